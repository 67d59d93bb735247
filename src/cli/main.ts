import { CommanderError } from 'commander';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import { plain } from '../resources/plain-text.js';
import { needsOnlyOutline, outlinedProgram } from './outline.js';
import { paint } from './terminal.js';

/** Exit codes: 0, 1 for a failure, 2 for wrong usage. */
export async function main(argv: readonly string[]): Promise<void> {
  const isServer = (): boolean => process.listenerCount('SIGHUP') > 0;
  // A reader such as `head` may leave early. A server must still shut down in order.
  process.stdout.on('error', (error) => isServer() || process.exit(codeOf(error) === 'EPIPE' ? 0 : 1));
  process.stderr.on('error', () => {});
  let namesProject = (): boolean => false;
  try {
    const program = needsOnlyOutline(argv.slice(2)) ? outlinedProgram() : (await import('./program.js')).buildProgram();
    namesProject = () => Boolean(program.opts().project || process.env.WEFT_PROJECT);
    await program.parseAsync(argv);
  } catch (error) {
    if (error instanceof CommanderError) {
      process.exitCode = error.exitCode === 0 ? 0 : 2;
      return;
    }
    const detail =
      process.env.WEFT_DEBUG && error instanceof Error && !(error instanceof WeftError) ? error.stack : undefined;
    console.error(`${paint(process.stderr, 'red', 'error:')} ${plain(detail ?? messageOf(error))}`);
    // That name is what is left when the user gave none, and a tenant seldom has a role there.
    if (messageOf(error) === 'there is no project "default"' && !namesProject())
      console.error('  Give --project, or set WEFT_PROJECT. "weft whoami" lists your projects.');
    process.exitCode = 1;
  }
}
