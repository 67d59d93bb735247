import { type Command, Option } from 'commander';
import { kinds, type Plural } from '../../resources/kinds.js';
import { size } from '../../resources/quantity.js';
import { levels } from '../../resources/rule.js';
import { lazily, parsedBy, wholeNumber, withExamples } from '../arguments.js';
import { addApiKey } from './api-keys.js';
import { addFunction } from './functions.js';
import { addHold, addHost, addPowerBudget } from './hosts.js';
import { addMicroVm } from './microvms.js';
import { addModel, addPeer } from './models.js';
import { labelOption, withWait } from './options.js';
import { addProject } from './projects.js';
import { addTask } from './tasks.js';
import { addChart, addImage, addRegistry, addSecret, addVolume } from './workload-parts.js';

const records = () => import('../commands/records.js');
const setRecords = () => import('../commands/set-records.js');

/** A noun of the CLI as it is written in a sentence. */
function inWords(noun: string): string {
  return noun.replace('microvm', 'microVM').replace('api-', 'API ').replace('-', ' ');
}

/** `ls`, `get` and `rm`, which every kind has. */
function addNoun(program: Command, plural: Plural): Command {
  const { noun, summary } = kinds[plural];
  const [title, titles] = [inWords(noun), inWords(plural)];
  const command = program.command(noun).alias(plural).description(summary);
  withExamples(command.command('ls'), `weft ${noun} ls --label team=ml -o json`)
    .alias('list')
    .description(`List ${titles}`)
    .addOption(labelOption('only those with this label (repeatable)'))
    .option('-w, --watch', 'then print each change; with -o json, one to a line')
    .action(lazily(async () => (await records()).list.bind(undefined, plural)));
  withExamples(command.command('get'), `weft ${noun} get NAME -o yaml`)
    .description(`Show one ${title}`)
    .argument('<name>', `the ${title}`)
    .action(lazily(async () => (await records()).get.bind(undefined, plural)));
  withWait(withExamples(command.command('rm'), `weft ${noun} rm NAME`), 'they are gone')
    .alias('delete')
    .description(`Delete ${titles}`)
    .argument('<name...>', `the ${titles}`)
    .action(lazily(async () => (await records()).remove.bind(undefined, plural)));
  return command;
}

function addFlavor(flavor: Command): void {
  withExamples(flavor.command('set'), 'weft flavor set ai-h200 --vcpu 32 --ram 256Gi --gpu 1 --gpu-type nvidia-h200')
    .description('Create a flavor, or change the fields given')
    .argument('<name>', 'the flavor')
    .option('--vcpu <count>', 'virtual CPUs; a new flavor needs it', wholeNumber(1, 255))
    .option('--ram <size>', 'memory, such as 512Mi or 256Gi; a new flavor needs it', parsedBy(size('1Mi', '64Ti')))
    .option('--scratch <size>', 'the size of the writable disk (default: 1Gi)', parsedBy(size('16Mi')))
    .option('--gpu <count>', 'GPUs of the type --gpu-type (default: 0)', wholeNumber(0, 64))
    .option('--gpu-type <type>', 'the type of its GPUs, such as nvidia-h200')
    .option(
      '--driver-image <image>',
      'an image of the project weft-system, or a registry reference, with the driver; "" for none',
    )
    .option('--watts <count>', 'what it counts for in a power budget (default: an estimate)', wholeNumber(0, 1e6))
    .option('--shm <size>', 'the size of /dev/shm (default: half the RAM)', parsedBy(size('1Mi', '64Ti')))
    .addOption(labelOption())
    .action(lazily(async () => (await setRecords()).setFlavor));
}

function addRule(rule: Command): void {
  const set = withExamples(rule.command('set'), 'weft rule set spread --az same --rack different')
    .description('Create or replace a rule')
    .argument('<name>', 'the rule');
  for (const level of levels)
    set.addOption(
      new Option(`--${level} <relation>`, `whether its microVMs share one ${level === 'az' ? 'AZ' : level}`).choices([
        'same',
        'different',
      ]),
    );
  set
    .option('--preferred', 'place them anyway where it cannot be kept')
    .addOption(labelOption())
    .action(lazily(async () => (await setRecords()).setRule));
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
