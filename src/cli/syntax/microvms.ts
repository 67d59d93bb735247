import { type Command, InvalidArgumentError, Option } from 'commander';
import { restartPolicies } from '../../resources/guest.js';
import { MOST_IN_GROUP } from '../../resources/manifest.js';
import { microVmActionNames, microVmActions } from '../../resources/microvm.js';
import { addressSchema } from '../../resources/names.js';
import { keyValue, lazily, parsedBy, repeated, wholeNumber, withExamples } from '../arguments.js';
import { labelOption, withLogOptions, withWait } from './options.js';
import { volumeOption, withTemplate } from './template.js';

const microvms = () => import('../commands/microvms.js');
const sessions = () => import('../commands/sessions.js');
const configs = () => import('../commands/config.js');

function place(text: string): { microvm: string | undefined; path: string } {
  const [, microvm, path = text] = /^([a-z0-9-]+):(.*)$/s.exec(text) ?? [];
  return { microvm, path: path || '.' };
}

function portPair(text: string): { local: number; guest: number } {
  const [local = '', guest = local, extra] = text.split(':');
  if (extra !== undefined) throw new InvalidArgumentError('must be PORT or LOCAL:GUEST');
  return { local: wholeNumber(0, 65535)(local || '0'), guest: wholeNumber(1, 65535)(guest) };
}

function addSessions(microvm: Command): void {
  withExamples(microvm.command('exec'), 'weft microvm exec web -- sh', 'weft microvm exec db -- psql < dump.sql')
    .usage('<name> [options] -- command...')
    .description('Run a program in a running microVM, and exit with its code')
    .argument('<name>', 'the microVM')
    .argument('<command...>', 'after --, the program and its arguments')
    .option('-t, --tty', 'give it a terminal (default: if stdin and stdout are one)')
    .option('-T, --no-tty', 'give it no terminal')
    .option('-n, --no-stdin', 'give it no input')
    .addOption(new Option('-i, --stdin', 'pass stdin on to it').default(true).hideHelp())
    .option('-e, --env <key=value>', 'add an environment variable (repeatable)', keyValue)
    .option('-u, --user <user>', "who runs it, as USER or USER:GROUP (default: the command's)")
    .option('-w, --workdir <path>', "the folder to run in (default: the command's)")
    .option('--builtin', "take the program from Weft's busybox, for an image that has no shell")
    .action(lazily(async () => (await sessions()).exec));
  withExamples(microvm.command('cp'), 'weft microvm cp ./site web:/www', 'weft microvm cp web:/var/log/app.log .')
    .description('Copy a file or a folder into a running microVM, or out of one')
    .argument('<source>', 'what to copy, as PATH or MICROVM:PATH', place)
    .argument('<target>', 'where to put it, as PATH or MICROVM:PATH', place)
    .option('-u, --user <user>', "who reads or writes in the guest (default: the command's user)")
    .hook('preAction', (command) => {
      if (command.args.filter((text) => place(text).microvm).length !== 1)
        command.error('error: exactly one side must be MICROVM:PATH; write a local name that has a colon as ./NAME');
    })
    .action(lazily(async () => (await sessions()).copy));
  withExamples(
    microvm.command('port-forward'),
    'weft microvm port-forward desk 2222:22',
    'weft microvm port-forward web :80',
  )
    .description('Forward local ports to ports of a running microVM, until Ctrl-C')
    .argument('<name>', 'the microVM')
    .argument('<port...>', 'PORT, or LOCAL:GUEST; with no LOCAL, a free one', repeated(portPair))
    .option('--address <address>', 'the local address to listen on', parsedBy(addressSchema), '127.0.0.1')
    .action(lazily(async () => (await sessions()).forwardPorts));
}

function addConfig(config: Command): void {
  withWait(
    withExamples(config.command('set'), 'weft microvm config set web LOG_LEVEL=debug --wait'),
    'the guest has it',
  )
    .description("Set keys of a microVM's config, all in one revision")
    .argument('<name>', 'the microVM')
    .argument('<key=value...>', 'each key is a file, and its value is the content', keyValue)
    .action(lazily(async () => (await configs()).set));
  withWait(withExamples(config.command('unset'), 'weft microvm config unset web LOG_LEVEL'), 'the guest has it')
    .description("Remove keys from a microVM's config")
    .argument('<name>', 'the microVM')
    .argument('<key...>', 'the keys to remove')
    .action(lazily(async () => (await configs()).unset));
  withExamples(config.command('ls'), 'weft microvm config ls web')
    .alias('list')
    .description("Show a microVM's config, and the revision that the guest has")
    .argument('<name>', 'the microVM')
    .action(lazily(async () => (await configs()).list));
}

export function addMicroVm(microvm: Command): void {
  const run = withTemplate(microvm.command('run'))
    .usage('<name> --image <image> --flavor <flavor> [options] [-- command...]')
    .description('Create a microVM and boot it')
    .argument('<name>', 'a name for the microVM')
    .argument('[command...]', "after --, in place of the image's cmd")
    .option(
      '-p, --port <port>',
      'publish a TCP port of the guest on its host (repeatable)',
      repeated(wholeNumber(1, 65535)),
    )
    .addOption(
      new Option(
        '--on-host-loss <what>',
        'if its host is lost, stay, or move to another with an empty disk (default: stay)',
      ).choices(['stay', 'move']),
    )
    .option('--az <az>', 'only hosts of this AZ')
    .option('--rule <rule>', 'a rule that keeps it with, or apart from, the others that name it')
    .option('--count <count>', 'create NAME-1 to NAME-COUNT, and place all or none', wholeNumber(1, MOST_IN_GROUP))
    .addOption(volumeOption())
    .option('--config <key=value>', 'give it a file in /run/weft/config (repeatable)', keyValue)
    .addOption(
      new Option('--restart <policy>', 'when to boot it again after it ends (default: never)').choices(restartPolicies),
    )
    .addOption(labelOption())
    .option('--replace', 'if it exists with another spec, change it, which restarts it')
    .action(lazily(async () => (await microvms()).run));
  withExamples(
    withWait(run, 'it runs and listens on its ports, or has ended'),
    'weft microvm run web --image busybox --flavor tiny --port 80 --wait -- httpd -f -p 80 -h /etc',
    "weft microvm run job --image busybox --flavor tiny --env WHO=world -- sh -c 'echo hello $WHO'",
  );
  for (const action of microVmActionNames) {
    withWait(
      withExamples(microvm.command(action), `weft microvm ${action} web --wait`),
      action === 'stop' ? 'it has stopped' : 'it runs',
    )
      .description(microVmActions[action])
      .argument('<name>', 'the microVM')
      .action(lazily(async () => (await microvms()).act.bind(undefined, action)));
  }
  withLogOptions(
    withExamples(microvm.command('logs'), 'weft microvm logs web -f --tail 20'),
    'keep printing until the guest ends',
  )
    .description("Print a microVM's console")
    .argument('<name>', 'the microVM')
    .action(lazily(async () => (await microvms()).logs));
  for (const command of microvm.commands)
    if (['stop', 'restart', 'rm'].includes(command.name()))
      command.option('--force', 'kill it at once, with no grace time');
  addSessions(microvm);
  addConfig(microvm.command('config').description('Files in /run/weft/config that change without a restart'));
}
