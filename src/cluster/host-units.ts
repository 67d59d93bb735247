// The systemd units of a host, from appliance/systemd.
import { readFile } from 'node:fs/promises';
import { packageFile } from '../runtime/files.js';

const DAEMON = 'weft-node.service';
const GUESTS = 'weft-guests.service';

/** One word, with nothing in it that systemd would expand. It must hold no control character. */
function quoted(text: string): string {
  return `"${text.replace(/["\\]/g, '\\$&').replaceAll('%', '%%')}"`;
}

/** Command lines also expand variables. */
function commandWords(options: Record<string, string | undefined>): string {
  return Object.entries(options)
    .flatMap(([name, value]) => (value === undefined ? [] : [`--${name} ${quoted(value).replaceAll('$', () => '$$')}`]))
    .join(' ');
}

/** The text of each unit, by name, for `weft node run` with these options. */
export async function renderUnits(run: {
  bundle: string;
  appliance: string | undefined;
  dir: string;
}): Promise<Record<string, string>> {
  const render = async (name: string, args: string): Promise<string> =>
    (await readFile(packageFile(`appliance/systemd/${name}`), 'utf8')).replace(/@ARGUMENTS@|@FOLDER@/g, (mark) =>
      mark === '@FOLDER@' ? quoted(run.dir) : args,
    );
  return {
    [DAEMON]: await render(DAEMON, commandWords(run)),
    [GUESTS]: await render(GUESTS, commandWords({ dir: run.dir })),
  };
}

/** The arguments of each systemctl call. The guests' unit is never restarted: that would stop them. */
export function systemctlCalls(root: string, start: boolean): string[][] {
  // The running systemd knows nothing of another root.
  if (root !== '/') return [[`--root=${root}`, 'enable', DAEMON, GUESTS]];
  return [['daemon-reload'], ['enable', DAEMON, GUESTS], ...(start ? [['restart', DAEMON]] : [])];
}
