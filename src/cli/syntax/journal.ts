import { type Command, InvalidArgumentError } from 'commander';
import { MOST_LISTED, requestIdSchema, USUALLY_LISTED } from '../../resources/journal.js';
import { kinds } from '../../resources/kinds.js';
import { nameSchema } from '../../resources/names.js';
import { momentSchema } from '../../resources/usage-report.js';
import { lazily, nonEmpty, parsedBy, wholeNumber, withExamples } from '../arguments.js';

const journal = () => import('../commands/journal.js');

const KINDS_BY_NOUN = new Map([
  ...Object.values(kinds).map(({ noun, name }): [string, string] => [noun, name]),
  ['cluster', 'Cluster'],
]);

function kindOf(text: string): string {
  const kind = [...KINDS_BY_NOUN].find((names) => names.some((each) => each.toLowerCase() === text.toLowerCase()));
  if (!kind) throw new InvalidArgumentError(`must be one of ${[...KINDS_BY_NOUN.keys()].join(', ')}`);
  return kind[1];
}

function withScope(command: Command): Command {
  return command
    .option('--limit <count>', `show this many of the latest (default: ${USUALLY_LISTED})`, wholeNumber(1, MOST_LISTED))
    .option('-A, --all-projects', 'of every project and the cluster itself, for a cluster admin');
}

export function addJournalCommands(program: Command): void {
  withScope(withExamples(program.command('events'), 'weft events -f', 'weft events function hello', 'weft events host'))
    .description("Show what has happened to the project's records, and who did it")
    .argument('[kind]', 'only records of this kind, such as microvm', kindOf)
    .argument('[name]', 'only the record of this name, and the microVMs that it runs', parsedBy(nameSchema))
    .option('-f, --follow', 'keep printing; with -o json, one to a line')
    .action(lazily(async () => (await journal()).events));
  withScope(withExamples(program.command('audit'), 'weft audit --since 1h', 'weft audit -A --user ana -o json'))
    .description('Show who tried to change what in the project, at any gateway')
    .option('--since <when>', 'from then on: a duration before now, a date in UTC, or a time', parsedBy(momentSchema))
    .option('--until <when>', 'up to then, in the same forms as --since (default: now)', parsedBy(momentSchema))
    .option('--user <name>', "only this user's calls, or api-key/PROJECT/NAME's", nonEmpty)
    .option('--request-id <id>', 'only the call with this Weft-Request-Id', parsedBy(requestIdSchema))
    .option('--reads', "also the plain reads that were made with the cluster's own token")
    .action(lazily(async () => (await journal()).audit));
}
