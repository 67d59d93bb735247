import { resolve } from 'node:path';
import { installHost } from '../../cluster/host-install.js';
import type { Globals } from '../context.js';
import { print } from '../output.js';
import { tell } from '../terminal.js';

interface Options extends Globals {
  bundle?: string;
  appliance?: string;
  dir?: string;
  root?: string;
  start: boolean;
}

export async function installNode({ bundle, appliance, start, ...options }: Options): Promise<void> {
  const root = resolve(options.root ?? '/');
  const dir = options.dir && resolve(options.dir);
  // The folders that it makes are for every user to enter, whatever the admin's own habit.
  process.umask(0o022);
  const release = await installHost({ bundle, appliance, dir, root, start, progress: tell });
  print(options.output, { release }, () => console.log(`Installed Weft ${release}`));
  if (root !== '/') return;
  tell(start ? 'Follow it with: journalctl -fu weft-node' : 'Start it with: systemctl restart weft-node');
}
