import { type Command, InvalidArgumentError, Option } from 'commander';
import { lazily, nonEmpty, repeated, wholeNumber, withExamples } from '../arguments.js';
import { labelOption, withWait } from './options.js';
import { neededOnlyFor, withPool, withReplicaLogs } from './pools.js';
import { withChart, withTemplate } from './template.js';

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
      noun.command('deploy'),
      'weft function deploy web --image nginx:1.27 --flavor small --port 80 --health / --max 3 --wait',
      'weft function deploy web --image nginx:1.28 --wait',
      'weft function deploy shop --chart shop-1.2.0.tgz --service shop-front --port 80 --set replicaCount=1',
      'weft function deploy web --min 1 --unset rateLimit',
    ),
  );
  neededOnlyFor(deploy, 'a new function without a chart');
  withWait(withChart(deploy), ROLLED_OUT)
    .usage('<name> [options] [-- command...]')
    .description('Create a function, or change the fields given')
    .argument('<name>', 'the function')
    .argument('[command...]', "after --, in place of the image's cmd")
    .option('--service <name>', "the chart's Service that takes the calls")
    .option(
      '-p, --port <port>',
      'where the command or the Service listens; a new function needs it',
      wholeNumber(1, 65_535),
    )
    .addOption(new Option('--protocol <protocol>', 'what the port speaks (default: http)').choices(['http', 'grpc']))
    .option('--path <path>', "the path that NVCF's exec and pexec routes call (default: /)")
    .option('--health <path>', 'a replica is healthy once a GET of this answers 2xx (default: once the port is open)');
  withPool(deploy, { startTime: '5m', concurrency: 1, idle: '5m', timeout: '15m', drainTime: '15m' })
    .option('--snapshot', 'start later replicas from a snapshot of a healthy one')
    .option('--no-snapshot', 'boot every replica (the default)')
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
    noun.command('invoke'),
    'weft function invoke web /index.html',
    "weft function invoke embed /v1/embeddings -H 'Content-Type: application/json' -d @request.json",
  )
    .description('Call a function, and print the body of its answer')
    .argument('<name>', 'the function')
    .argument('[path]', 'the path to call, with any query (default: /)')
    .option('-X, --method <method>', 'the HTTP method (default: POST with --data, else GET)', method)
    .option('-d, --data <data>', 'the body; @FILE for a file, or @- for stdin')
    .option('-H, --header <header>', 'a header to send, as "NAME: VALUE" (repeatable)', header)
    .option('-i, --include', 'print the status and the headers too, on stderr')
    .action(lazily(async () => (await import('../commands/invoke.js')).invoke));
  withReplicaLogs(withExamples(noun.command('logs'), 'weft function logs web -f --tail 20'))
    .description("Print the consoles of a function's replicas")
    .argument('<name>', 'the function')
    .action(lazily(async () => (await functions()).logs));
  withExamples(noun.command('versions'), 'weft function versions web')
    .description("List a function's latest versions")
    .argument('<name>', 'the function')
    .action(lazily(async () => (await functions()).versions));
  withWait(
    withExamples(noun.command('rollback'), 'weft function rollback web --wait', 'weft function rollback web --to 3'),
    ROLLED_OUT,
  )
    .description('Go back to an earlier version')
    .argument('<name>', 'the function')
    .option(
      '--to <number>',
      'a version from "weft function versions" (default: the one that served before)',
      wholeNumber(1, 1e9),
    )
    .action(lazily(async () => (await functions()).rollback));
}
