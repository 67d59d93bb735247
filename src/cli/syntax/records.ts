import { type Command, Option } from 'commander';
import { roles } from '../../resources/kind.js';
import { kinds, type Plural } from '../../resources/kinds.js';
import { size } from '../../resources/quantity.js';
import { levels } from '../../resources/rule.js';
import { keyValue, lazily, parsedBy, wholeNumber, withExamples } from '../arguments.js';
import { addApiKey } from './api-keys.js';
import { addFunction } from './functions.js';
import { addHold, addHost, addPowerBudget } from './hosts.js';
import { addMicroVm } from './microvms.js';
import { addModel, addPeer } from './models.js';
import { labelOption, withWait } from './options.js';
import { addTask } from './tasks.js';
import { addChart, addImage, addRegistry, addSecret, addVolume } from './workload-parts.js';

const records = () => import('../commands/records.js');
const catalogues = () => import('../commands/catalogues.js');

/** `ls`, `get` and `rm`, which every kind has. */
function addNoun(program: Command, plural: Plural): Command {
  const { noun, summary } = kinds[plural];
  const command = program.command(noun).alias(plural).description(summary);
  withExamples(command.command('ls'), `weft ${noun} ls --label team=ml -o json`)
    .alias('list')
    .description(`List ${plural}`)
    .addOption(labelOption('only those with this label (repeatable)'))
    .option('-w, --watch', 'then print each change')
    .action(lazily(async () => (await records()).list.bind(undefined, plural)));
  withExamples(command.command('get <name>'), `weft ${noun} get NAME -o yaml`)
    .description(`Show a ${noun}`)
    .action(lazily(async () => (await records()).get.bind(undefined, plural)));
  withWait(withExamples(command.command('rm <name...>'), `weft ${noun} rm NAME`), 'it is gone')
    .alias('delete')
    .description(`Delete a ${noun}`)
    .action(lazily(async () => (await records()).remove.bind(undefined, plural)));
  return command;
}

function addFlavor(flavor: Command): void {
  withExamples(
    flavor.command('set <name>'),
    'weft flavor set ai-h200 --vcpu 32 --ram 256Gi --gpu 1 --gpu-type nvidia-h200',
  )
    .description('Create a flavor, or change the fields given')
    .option('--vcpu <count>', 'virtual CPUs; a new flavor needs it', wholeNumber(1, 255))
    .option('--ram <size>', 'memory, such as 512Mi or 256Gi; a new flavor needs it', parsedBy(size('1Mi', '64Ti')))
    .option('--scratch <size>', 'the writable disk (default: 1Gi)', parsedBy(size('16Mi')))
    .option('--gpu <count>', 'GPUs', wholeNumber(0, 64))
    .option('--gpu-type <type>', 'such as nvidia-h200')
    .option(
      '--driver-image <image>',
      'an image of the project weft-system, or a registry reference, with the driver; "" for none',
    )
    .option('--watts <count>', 'what it counts for in a power budget (default: an estimate)', wholeNumber(0, 1e6))
    .option('--shm <size>', 'the size of /dev/shm (default: half the RAM)', parsedBy(size('1Mi', '64Ti')))
    .addOption(labelOption())
    .action(lazily(async () => (await catalogues()).setFlavor));
}

function addProject(project: Command): void {
  withExamples(project.command('set <name>'), 'weft project set acme --label team=ml')
    .alias('create')
    .description('Create a project, or change its labels')
    .addOption(labelOption())
    .action(lazily(async () => (await catalogues()).setProject));
  withExamples(project.command('quota <name>'), 'weft project quota acme --vcpu 256 --ram 2Ti --gpu nvidia-h200=8')
    .description('Change the limits given')
    .option('--vcpu <count>', 'virtual CPUs', wholeNumber(0, 1e9))
    .option('--ram <size>', 'memory', parsedBy(size()))
    .option('--gpu <type=count>', 'GPUs of one type (repeatable)', keyValue)
    .option('--microvms <count>', 'microVMs, stopped ones too', wholeNumber(0, 1e9))
    .option('--volumes <count>', 'volumes', wholeNumber(0, 1e9))
    .option('--storage <size>', 'the sizes of its volumes, added up', parsedBy(size()))
    .option('--weights <size>', 'the fetched weights of its replicas, each set once', parsedBy(size()))
    .option('--clear', 'first remove every limit')
    .action(lazily(async () => (await catalogues()).setQuota));
  const forMember = (command: Command): Command =>
    command
      .addOption(
        new Option('--user <user>', "a user's name, token subject or verified email address").conflicts('group'),
      )
      .option('--group <group>', "a group from the issuer's tokens")
      .hook('preAction', () => {
        if (command.opts().user === undefined && command.opts().group === undefined)
          command.error('error: give --user or --group');
      });
  forMember(withExamples(project.command('grant <name>'), 'weft project grant acme --group ml-team --role member'))
    .description('Give a user or a group a role in a project')
    .addOption(new Option('--role <role>', 'what they may do').choices(roles).makeOptionMandatory())
    .action(lazily(async () => (await catalogues()).setMember));
  forMember(withExamples(project.command('revoke <name>'), 'weft project revoke acme --user ana@example.com'))
    .description('Take a role that "grant" gave')
    .action(lazily(async () => (await catalogues()).setMember));
}

function addRule(rule: Command): void {
  const set = withExamples(rule.command('set <name>'), 'weft rule set spread --az same --rack different').description(
    'Create or replace a rule',
  );
  for (const level of levels)
    set.addOption(
      new Option(`--${level} <relation>`, `whether its microVMs share one ${level}`).choices(['same', 'different']),
    );
  set
    .option('--preferred', 'place them anyway where it cannot be kept')
    .addOption(labelOption())
    .action(lazily(async () => (await catalogues()).setRule));
}

export function addRecordCommands(program: Command): void {
  addMicroVm(addNoun(program, 'microvms'));
  addFunction(addNoun(program, 'functions'));
  addModel(addNoun(program, 'models'));
  addTask(addNoun(program, 'tasks'));
  addApiKey(addNoun(program, 'api-keys'));
  addImage(addNoun(program, 'images'));
  addChart(program);
  addSecret(addNoun(program, 'secrets'));
  addVolume(addNoun(program, 'volumes'));
  addRegistry(addNoun(program, 'registries'));
  addPeer(addNoun(program, 'peers'));
  addFlavor(addNoun(program, 'flavors'));
  addProject(addNoun(program, 'projects'));
  addHost(addNoun(program, 'hosts'));
  addHold(addNoun(program, 'holds'));
  addPowerBudget(addNoun(program, 'power-budgets'));
  addRule(addNoun(program, 'rules'));
  addNoun(program, 'users');
}
