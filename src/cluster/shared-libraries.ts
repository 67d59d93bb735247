import { WeftError } from '../resources/errors.js';
import { runProgram } from '../runtime/processes.js';

export const LOADER = 'ld-linux-x86-64.so.2';

/** Where `loader`, a command, finds each library that `program` needs, by the name under which it is asked for. */
export async function librariesOf(program: string, loader: readonly string[]): Promise<Map<string, string>> {
  const listing = await runProgram([...loader, '--list', program], { env: {} });
  const missing = /(\S+) => not found/.exec(listing);
  if (missing) throw new WeftError('environment', `${program} needs ${missing[1]}, which cannot be found`);
  const lines = [...listing.matchAll(/^\s*([^\s/]+) => (.+) \(0x\w+\)$/gm)];
  return new Map(lines.map(([, name = '', path = '']) => [name, path]));
}
