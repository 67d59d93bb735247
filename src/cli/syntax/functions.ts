import { type Command, InvalidArgumentError, Option } from 'commander';
import { nameSchema } from '../../resources/names.js';
import { duration } from '../../resources/quantity.js';
import { rateSchema } from '../../resources/rate.js';
import { lazily, nonEmpty, parsedBy, repeated, wholeNumber, withExamples } from '../arguments.js';
import { labelOption, withWait } from './options.js';
import { withTemplate } from './template.js';

const functions = () => import('../commands/functions.js');

const TOKEN = /^[\w!#$%&'*+.^`|~-]+$/;
const ROLLED_OUT = 'the version takes the calls, and fail if it does not come up';

function header(text: string, earlier: Record<string, string[]> = {}): Record<string, string[]> {
  const name = text.slice(0, Math.max(0, text.indexOf(':'))).toLowerCase();
  if (!TOKEN.test(name)) throw new InvalidArgumentError('must be "NAME: VALUE"');
  const others = Object.hasOwn(earlier, name) ? (earlier[name] ?? []) : [];
  return { ...earlier, [name]: [...others, text.slice(name.length + 1).trim()] };
}

function method(text: string): string {
  if (!TOKEN.test(text)) throw new InvalidArgumentError('must be an HTTP method such as PUT');
  return text;
}

function addDeploy(noun: Command): void {
  const deploy = withTemplate(
    withExamples(
      noun.command('deploy <name> [command...]'),
      'weft function deploy web --image nginx:1.27 --flavor small --port 80 --health / --max 3 --wait',
      'weft function deploy web --image nginx:1.28 --wait',
      'weft function deploy web --min 1 --unset rateLimit',
    ),
  );
  for (const option of deploy.options.filter(({ mandatory }) => mandatory))
    option.makeOptionMandatory(false).description += '; a new function needs it';
  withWait(deploy, ROLLED_OUT)
    .description('Create a function, or change what is given of one')
    .option('-p, --port <port>', 'where the command listens; a new function needs it', wholeNumber(1, 65_535))
    .addOption(new Option('--protocol <protocol>', 'what the port speaks (default: http)').choices(['http', 'grpc']))
    .option('--path <path>', 'where exec and pexec deliver (default: /)')
    .option('--health <path>', 'a GET of it must answer 2xx (default: the port must be open)')
    .option(
      '--start-time <duration>',
      'how long a replica may take to get healthy (default: 5m)',
      parsedBy(duration('1s', '1d')),
    )
    .option('--min <count>', 'replicas that always run (default: 0)', wholeNumber(0, 1000))
    .option('--max <count>', 'the most replicas (default: --min, or 1)', wholeNumber(1, 1000))
    .option('--concurrency <count>', 'calls at once on one replica (default: 1)', wholeNumber(1, 10_000))
    .option(
      '--idle <duration>',
      'how long a replica above --min may go without a call (default: 5m)',
      parsedBy(duration('1s', '7d')),
    )
    .option(
      '--call-timeout <duration>',
      'how long a call may pass no byte (default: 15m)',
      parsedBy(duration('1s', '1d')),
    )
    .option(
      '--drain-time <duration>',
      'how long a replica that is to stop may finish its calls (default: 15m)',
      parsedBy(duration('0s', '1d')),
    )
    .option('--az <az>', 'run only in this AZ (repeatable)', repeated(parsedBy(nameSchema)))
    .option('--snapshot', 'start later replicas from a snapshot of a healthy one')
    .option('--no-snapshot', 'boot every replica (the default)')
    .option('--rate-limit <rates>', 'for all callers together, such as 10-S,500-H', parsedBy(rateSchema))
    .option('--caller-rate-limit <rates>', 'for each user or API key', parsedBy(rateSchema))
    .option(
      '--unset <field>',
      'remove a field of the spec, such as azs, scale.max or env.DEBUG (repeatable)',
      repeated(nonEmpty),
    )
    .addOption(labelOption())
    .action(lazily(async () => (await functions()).deploy));
}

export function addFunction(noun: Command): void {
  addDeploy(noun);
  withExamples(
    noun.command('invoke <name> [path]'),
    'weft function invoke web /index.html',
    "weft function invoke embed /v1/embeddings -H 'Content-Type: application/json' -d @request.json",
  )
    .description('Call a function, and print the body of its answer')
    .option('-X, --method <method>', 'the HTTP method (default: POST with --data, else GET)', method)
    .option('-d, --data <data>', 'the body; @FILE for a file, or @- for standard input')
    .option('-H, --header <header>', '"NAME: VALUE" (repeatable)', header)
    .option('-i, --include', 'print the status and the headers too, on standard error')
    .action(lazily(async () => (await import('../commands/invoke.js')).invoke));
  withExamples(noun.command('logs <name>'), 'weft function logs web -f --tail 20')
    .description("Print the consoles of a function's replicas")
    .option('-f, --follow', 'keep printing')
    .option('-n, --tail <lines>', 'start this many lines from the end', wholeNumber(0, 1_000_000))
    .option('--replica <name>', 'only this one, from "weft microvm ls"', parsedBy(nameSchema))
    .action(lazily(async () => (await functions()).logs));
  withExamples(noun.command('versions <name>'), 'weft function versions web')
    .description("List a function's latest versions")
    .action(lazily(async () => (await functions()).versions));
  withWait(
    withExamples(
      noun.command('rollback <name>'),
      'weft function rollback web --wait',
      'weft function rollback web --to 3',
    ),
    ROLLED_OUT,
  )
    .description('Go back to an earlier version')
    .option('--to <number>', 'from "weft function versions" (default: the one that served before)', wholeNumber(1, 1e9))
    .action(lazily(async () => (await functions()).rollback));
}
