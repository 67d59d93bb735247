import { type Command, Option } from 'commander';
import { duration } from '../../resources/quantity.js';
import { keyValue, parsedBy, wholeNumber } from '../arguments.js';

export function labelOption(description = 'set a label (repeatable)'): Option {
  return new Option('-l, --label <key=value>', description).argParser(keyValue);
}

export function withWait(command: Command, until: string, timeout = '5m'): Command {
  return command
    .option('--wait', `wait until ${until}`)
    .option('--timeout <duration>', 'how long --wait waits', parsedBy(duration('1s', '7d')), timeout);
}

export function withLogOptions(command: Command, follow: string): Command {
  return command
    .option('-f, --follow', follow)
    .option('-n, --tail <lines>', 'start this many lines from the end', wholeNumber(0, 1_000_000));
}
