import { examine } from '../../dev/doctor.js';
import { nodeConfigSchema } from '../../resources/config.js';
import { readConfig } from '../../runtime/config-file.js';
import type { Globals } from '../context.js';
import { print, printTable } from '../output.js';
import { tell } from '../terminal.js';
import { devDirOf } from './dev-folder.js';

export async function doctor(options: Globals & { dir?: string; address?: string; config?: string }): Promise<void> {
  const node = options.config === undefined ? undefined : await readConfig(options.config, nodeConfigSchema);
  const findings = await examine(devDirOf(options), options.address, node?.gpus);
  print(options.output, { items: findings }, () => {
    const rows = findings.map(({ check, state, detail, fix }) => ({
      CHECK: check,
      STATE: state,
      DETAIL: fix ? `${detail}. To mend: ${fix}` : detail,
    }));
    printTable(rows);
  });
  if (!findings.some(({ state }) => state === 'fail')) return;
  tell('What is marked "fail" has to be mended.');
  process.exitCode = 1;
}
