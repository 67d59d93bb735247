import type { Command } from 'commander';
import { pciAddressSchema } from '../../resources/gpu.js';
import { size } from '../../resources/quantity.js';
import { lazily, parsedBy, withExamples } from '../arguments.js';

const manifests = () => import('../commands/manifests.js');
const capacity = () => import('../commands/capacity.js');

function withFiles(command: Command, limit: string): Command {
  return command
    .requiredOption('-f, --file <path...>', 'YAML or JSON files, folders of them, or - for stdin')
    .option('--max-size <size>', 'the most to read from all files together', parsedBy(size('1Ki', '500Mi')), limit);
}

export function addGpuCommands(program: Command): void {
  const gpu = program.command('gpu').alias('gpus').description("The hosts' cards and MIG slices");
  withExamples(gpu.command('ls'), 'weft gpu ls')
    .alias('list')
    .description('List each GPU, and who holds it')
    .action(lazily(async () => (await capacity()).listGpus));
  const actions = {
    disable: 'Give a card to no new guest; one that holds it keeps it',
    enable: 'Put a card back in service',
  };
  for (const action of ['disable', 'enable'] as const) {
    withExamples(gpu.command(action), `weft gpu ${action} gpu-a1 0000:1b:00.0`)
      .description(actions[action])
      .argument('<host>', 'the host that has it')
      .argument('<address>', 'its PCI address, from "weft gpu ls"', parsedBy(pciAddressSchema))
      .action(lazily(async () => (await capacity()).setGpu.bind(undefined, action)));
  }
}

export function addPlacementCommands(program: Command): void {
  withFiles(
    withExamples(
      program.command('apply'),
      'weft apply -f examples/spread.yaml --dry-run',
      'weft flavor ls -o yaml | weft apply -f -',
    ),
    '16Mi',
  )
    .description('Create or replace the records in files, and show what changed')
    .option('--dry-run', 'check and show, and change nothing')
    .action(lazily(async () => (await manifests()).apply));
  withFiles(
    withExamples(
      program.command('plan'),
      'weft plan -f examples/gpu-fleet.yaml',
      'weft plan --live -f examples/spread.yaml',
    ),
    '256Mi',
  )
    .description('Say whether microVMs would fit, and where')
    .option('--live', "place them on the cluster's hosts, not on hosts from the files")
    .action(lazily(async () => (await manifests()).plan));
  withExamples(program.command('capacity'), 'weft capacity --project acme')
    .description("Show the project's quota and use, and how many more of each flavor would fit")
    .action(lazily(async () => (await capacity()).capacity));
}
