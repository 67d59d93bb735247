import { examine } from '../../dev/doctor.js';
import type { Globals } from '../context.js';
import { print, printTable } from '../output.js';
import { tell } from '../terminal.js';
import { devDirOf } from './dev-folder.js';

export async function doctor(options: Globals & { dir?: string; address?: string }): Promise<void> {
  const findings = await examine(devDirOf(options), options.address);
  print(options.output, findings, () => {
    const rows = findings.map(({ check, state, detail, fix }) => ({
      CHECK: check,
      STATE: state,
      DETAIL: fix ? `${detail}. To mend: ${fix}` : detail,
    }));
    printTable(rows);
  });
  if (!findings.some(({ state }) => state === 'fail')) return;
  tell('"weft dev" cannot run until what is marked "fail" is mended.');
  process.exitCode = 1;
}
