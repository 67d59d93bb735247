// The commands for the appliance on this host.
import { existsSync } from 'node:fs';
import { rename } from 'node:fs/promises';
import { appliancePaths, STOP_GRACE_MS } from '../../appliance-keeper/layout.js';
import { messageOf, WeftError } from '../../resources/errors.js';
import { plain } from '../../resources/plain-text.js';
import { lockFolder } from '../../runtime/file-lock.js';
import { readConsole } from '../../vmm/console-log.js';
import { stopAllGuests } from '../../vmm/stop-all.js';
import { tell } from '../terminal.js';

function pathsIn(dir: string): ReturnType<typeof appliancePaths> {
  const paths = appliancePaths(dir);
  if (existsSync(paths.state)) return paths;
  throw new WeftError(
    'environment',
    `no appliance has run from ${dir}, or you may not read it: give the node daemon's --dir, as root`,
  );
}

export async function logs(options: { dir: string; follow?: boolean; tail?: number }): Promise<void> {
  const query = { tail: options.tail, follow: () => options.follow ?? false };
  const decoder = new TextDecoder();
  for await (const bytes of readConsole(pathsIn(options.dir).guest, query, new AbortController().signal))
    process.stdout.write(plain(decoder.decode(bytes, { stream: true })));
}

async function whileDown(dir: string, work: (dataDisk: string) => Promise<void>): Promise<void> {
  const { home, dataDisk } = pathsIn(dir);
  const lock = await lockFolder(
    home,
    'weft node',
    'it would boot the appliance again, so stop it first. That leaves guests running',
  );
  try {
    tell('Shutting the appliance down');
    const failures: unknown[] = [];
    await stopAllGuests(home, (error) => failures.push(error), STOP_GRACE_MS);
    if (failures.length > 0) throw new WeftError('environment', `cannot stop the appliance: ${messageOf(failures[0])}`);
    await work(dataDisk);
  } finally {
    await lock.stop();
  }
}

export function stop({ dir }: { dir: string }): Promise<void> {
  return whileDown(dir, async () => tell('It is down until the node daemon starts again.'));
}

export function reset({ dir }: { dir: string }): Promise<void> {
  return whileDown(dir, async (dataDisk) => {
    if (!existsSync(dataDisk)) return tell('It has no data disk, and boots blank already.');
    const aside = `${dataDisk}.${new Date().toISOString().replace(/\D/g, '')}`;
    await rename(dataDisk, aside);
    tell(`It boots blank next time. Its data is in ${aside}: delete that once the cluster is whole again.`);
  });
}
