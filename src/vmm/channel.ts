// The host's half of the protocol in images/init.sh.
import type { Launch } from '../resources/guest.js';

/** The built-in image's own command. */
const IDLE_COMMAND = ['sleep', '2147483647'];

export type InitState =
  { say: 'waiting' | 'running' | 'ready' } | { say: 'exited'; code: number } | { say: 'failed'; reason: string };

/** What a line from the guest means. The guest is not trusted, so anything else is ignored. */
export function parseInitLine(line: string): InitState | undefined {
  const [, say, rest = ''] = /^weft1 (\w+) ?([ -~]{0,200})$/.exec(line) ?? [];
  if (say === 'waiting' || say === 'running' || say === 'ready') return { say };
  if (say === 'exited' && /^\d{1,3}$/.test(rest)) return { say, code: Number(rest) };
  return say === 'failed' ? { say, reason: rest } : undefined;
}

export function initLine(verb: 'status' | 'stop' | 'poweroff'): string {
  // The leading newline ends any half line that an earlier daemon left.
  return `\nweft1 ${verb}`;
}

function shellWords(words: readonly string[]): string {
  return words.map((word) => `'${word.replaceAll("'", `'\\''`)}'`).join(' ');
}

export function runLine({ hostname, command, env, ports }: Launch): string {
  const variables = {
    PATH: '/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin',
    HOME: '/root',
    HOSTNAME: hostname,
    ...env,
  };
  const script = [
    `name=${shellWords([hostname])}`,
    `ports='${ports.map(({ guest }) => guest).join(' ')}'`,
    `search_path=${shellWords([variables.PATH])}`,
    `with_env() { exec env -i ${shellWords(Object.entries(variables).map((pair) => pair.join('=')))} "$@"; }`,
    `set -- ${shellWords(command.length > 0 ? command : IDLE_COMMAND)}`,
  ];
  // The final word proves that the line is whole.
  return `\nweft1 run ${Buffer.from(script.join('\n')).toString('base64')} end`;
}
