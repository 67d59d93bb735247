import { Command, CommanderError, Option } from 'commander';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import { version } from '../runtime/version.js';
import { withExamples } from './arguments.js';
import { addAccountCommands } from './syntax/account.js';
import { addLockCommands } from './syntax/locks.js';
import { addPlacementCommands } from './syntax/placement.js';
import { addRecordCommands } from './syntax/records.js';
import { addServerCommands } from './syntax/servers.js';
import { addUsageCommand } from './syntax/usage.js';
import { paint, plain } from './terminal.js';

export function buildProgram(): Command {
  const program = new Command('weft')
    .description('Run microVMs on the GPU hosts of three data centres')
    .version(version)
    .addOption(
      new Option('-o, --output <format>', 'how to print data').choices(['table', 'json', 'yaml']).default('table'),
    )
    .option('--project <name>', 'the project (default: WEFT_PROJECT, the config file, or "default")')
    .configureHelp({ showGlobalOptions: true })
    .configureOutput({ outputError: (text, write) => write(plain(text)) })
    .showHelpAfterError('(add --help for usage)')
    .exitOverride();
  addRecordCommands(program.commandsGroup('Records:'));
  addLockCommands(program);
  addPlacementCommands(program);
  addUsageCommand(program);
  addAccountCommands(program.commandsGroup('Your account:'));
  addServerCommands(program.commandsGroup('Running Weft:'));
  return withExamples(
    program,
    'weft dev',
    'weft microvm run job --image busybox --flavor tiny --wait -- uname -a',
    'weft microvm ls -o json',
  );
}

/** Exit codes: 0, 1 for a failure, 2 for wrong usage. */
export async function main(argv: readonly string[]): Promise<void> {
  const isServer = (): boolean => process.listenerCount('SIGHUP') > 0;
  // A reader such as `head` may leave early. A server must still shut down in order.
  process.stdout.on('error', (error) => isServer() || process.exit(codeOf(error) === 'EPIPE' ? 0 : 1));
  process.stderr.on('error', () => {});
  try {
    await buildProgram().parseAsync(argv);
  } catch (error) {
    if (error instanceof CommanderError) {
      process.exitCode = error.exitCode === 0 ? 0 : 2;
      return;
    }
    const detail =
      process.env.WEFT_DEBUG && error instanceof Error && !(error instanceof WeftError) ? error.stack : undefined;
    console.error(`${paint(process.stderr, 'red', 'error:')} ${plain(detail ?? messageOf(error))}`);
    process.exitCode = 1;
  }
}
