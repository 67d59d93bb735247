import { mkdirSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { describe, expect, it } from 'vitest';
import { packageFile } from '../src/runtime/files.js';
import { endProcess, identify, runProgram } from '../src/runtime/processes.js';
import { buildInitrd } from '../src/vmm/boot-files.js';
import { consoleTail } from '../src/vmm/console-log.js';
import { countListedRules } from '../src/vmm/firewall.js';
import { guestsFolder, listGuestUids } from '../src/vmm/guest-record.js';
import { programs } from './support/programs.js';
import { tempDir, testScope } from './support/scope.js';

it("leaves colours out of a guest's last lines", async () => {
  const dir = tempDir(testScope());
  writeFileSync(join(dir, 'console.log'), '\x1b[31mno such file\r\n\x1b[0m');
  expect((await consoleTail(dir, 0)).lines).toEqual(['no such file']);
});

describe('a program that is run', () => {
  it('fails, and does not end its caller, when descriptors have run out', async () => {
    const script = `
      import { openSync } from 'node:fs';
      const { runProgram } = await import(process.argv[1]);
      const { stdout } = process;
      try { for (;;) openSync('/dev/null'); } catch {}
      await runProgram(['true']).catch(({ code, message }) => stdout.write(code + ': ' + message));`;
    const node = [process.execPath, '--input-type=module', '-e', script, packageFile('dist/runtime/processes.js')];
    expect(await runProgram(['prlimit', '--nofile=512', ...node])).toBe(
      'environment: cannot run true: spawn true EMFILE',
    );
  });

  it('is given up at its deadline, although a process that it started holds its output', async () => {
    let left;
    testScope().defer(() => left && endProcess(left, 0));
    const onOutput = (pid) => {
      left = identify(Number(pid));
    };
    await expect(runProgram(['sh', '-c', 'sleep 600 & echo $!; wait'], { timeoutMs: 500, onOutput })).rejects.toThrow(
      'sh did not finish in 0.5 s',
    );
  });

  it('is reported with the signal that ended it', async () => {
    await expect(runProgram(['sh', '-c', 'kill -TERM $$'])).rejects.toThrow('sh failed: killed by SIGTERM');
  });
});

it("takes only a missing guests' folder for an empty one", async () => {
  const dir = tempDir(testScope());
  expect(await listGuestUids(dir)).toEqual([]);
  symlinkSync('guests', guestsFolder(dir));
  await expect(listGuestUids(dir)).rejects.toMatchObject({ code: 'environment' });
});

it('builds an initrd with each module after those that it needs, in a folder with ".ko" in its name', async () => {
  const home = join(tempDir(testScope()), 'j.kowalski');
  const modules = join(home, 'modules');
  mkdirSync(modules, { recursive: true });
  writeFileSync(join(modules, 'virtio_blk.ko.gz'), gzipSync('\0depends=virtio\0'));
  writeFileSync(join(modules, 'virtio.ko'), '\0depends=\0');
  expect(await buildInitrd(join(home, 'work'), { ...(await programs()), modules })).toEqual([
    join(modules, 'virtio.ko'),
    join(modules, 'virtio_blk.ko.gz'),
  ]);
});

it("counts the firewall's rules, and no chain that another release has left", () => {
  const listing = `table inet weft_weft0 { # handle 2
	chain to_guest { # handle 1
		ip daddr . ct mark { 10.77.0.2 . 0x00000001 } accept # handle 4
		drop # handle 5
	}

	chain left_over { # handle 2
	}
}
`;
  expect(countListedRules(listing)).toBe(2);
  expect(countListedRules('')).toBe(0);
});
