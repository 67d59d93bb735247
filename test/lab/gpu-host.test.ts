import { readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { packageFile } from '../../src/runtime/files.js';
import { bundleFolder, fetchBundles } from '../../src/toolchain/cache.js';
import { chooseAccelerator } from '../../src/vmm/accelerator.js';
import { prepareBootFiles } from '../../src/vmm/boot-files.js';
import { Guest } from '../../src/vmm/guest.js';
import { jailedCommand, prepareJailer } from '../../src/vmm/jailer.js';
import { launchGuest } from '../../src/vmm/launch.js';
import { qemuArgs } from '../../src/vmm/qemu-args.js';
import { userNetwork } from '../../src/vmm/user-network.js';
import { launch } from '../support/cli.js';
import { programs } from '../support/programs.js';
import { tempDir, testScope } from '../support/scope.js';
import { withOneHost } from '../support/scripted-host.js';

describe('for real GPU hosts', () => {
  it('a q35 guest boots through OVMF, with a root port for each card and switch of an HGX board', async () => {
    const scope = testScope();
    const dir = tempDir(scope);
    const ovmf = { name: 'ovmf', packages: ['ovmf'], programs: {}, elsewhere: 'install ovmf' };
    await fetchBundles([ovmf], {});
    const tools = await programs();
    const devices = {
      cards: Array(12).fill([]),
      barBytes: 2 ** 30,
      firmware: join(bundleFolder(ovmf), 'usr/share/ovmf/OVMF.fd'),
      uuid: crypto.randomUUID(),
    };
    // The jail as a GPU guest has it, but for the VFIO nodes, which this machine may lack.
    const jail = {
      jailer: await prepareJailer(join(dir, 'jailer'), tools.cc),
      qemu: tools.qemu,
      firstUid: 1_900_000_000,
      namespaces: true,
    };
    const jailed = (dir, plan, boot) =>
      jailedCommand(jail, { dir, devices: [], folders: ['/sys'], offline: false }, (files) =>
        qemuArgs(plan, boot, machine.accelerator, files),
      );
    const machine = {
      tools,
      confinement: { command: jailed, limit() {} },
      boot: await prepareBootFiles(join(dir, 'boot'), tools),
      accelerator: await chooseAccelerator('tcg', tools),
      passthrough: { attach: async () => devices },
    };
    const command = ['sh', '-c', 'cat /sys/bus/pci/devices/*/class | grep -c 0x0604; ls -d /sys/firmware/efi'];
    const spec = {
      hostname: 'x',
      image: 'busybox',
      command,
      env: {},
      vcpu: 1,
      ramBytes: 2 ** 28,
      scratchBytes: 2 ** 25,
      ports: [],
      gpus: ['0000:00:00.0'],
    };
    const { disk: rootDisk, config: imageConfig } = machine.boot.images.get('busybox');
    const instance = { id: 'a'.repeat(20), launch: { ...spec, secrets: [], volumes: [] } };
    const { record, setup } = await launchGuest(
      join(dir, 'guest'),
      { instance, materials: { rootDisk, imageConfig, secrets: [] } },
      { ...machine, dir, network: userNetwork(machine.address) },
    );
    const guest = new Guest(join(dir, 'guest'), record, {
      setup,
      bootTimeoutMs: 200_000,
      release: async () => {},
      onChange() {},
      onError() {},
    });
    await guest.done;
    expect(guest.state).toMatchObject({ phase: 'exited', exitCode: 0 });
    expect(readFileSync(join(dir, 'guest/console.log'), 'utf8')).toContain('12\n/sys/firmware/efi\n');
  });

  it.each([
    [0, 0, 'ok: 1 x 2 card\nhost-a passed'],
    [1, 1, 'Failed'],
  ])('the acceptance script, when guests exit with %i, exits with %i and clears up', async (exitCode, code, says) => {
    const gpus = [0, 1].map((n) => ({ type: 'card', address: `0000:1${n}:00.0` }));
    const { scope, dir, origin, adminToken, host, client } = await withOneHost({ gpus });
    host.guestState = { phase: 'exited', exitCode };
    symlinkSync(packageFile('bin/weft.js'), join(dir, 'weft'));
    writeFileSync(join(dir, 'client.yaml'), JSON.stringify({ servers: [origin], caFile: 'pki/ca.pem' }));
    const env = {
      PATH: `${dir}:${process.env.PATH}`,
      HOME: dir,
      WEFT_CONFIG: join(dir, 'client.yaml'),
      WEFT_TOKEN: adminToken,
    };
    const run = await launch(scope, [packageFile('examples/accept-gpu-host.sh'), 'host-a'], { env }).done;
    expect({ code: run.code, output: run.stderr + run.stdout }).toEqual({
      code,
      output: expect.stringContaining(says),
    });
    expect((await client.projects.list()).items.map(({ name }) => name)).toEqual(['acme']);
  });
});
