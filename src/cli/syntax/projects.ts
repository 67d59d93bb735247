import { type Command, Option } from 'commander';
import { roles } from '../../resources/kind.js';
import { size } from '../../resources/quantity.js';
import { keyValue, lazily, parsedBy, wholeNumber, withExamples } from '../arguments.js';
import { labelOption } from './options.js';

const projects = () => import('../commands/projects.js');

export function addProject(project: Command): void {
  withExamples(project.command('set'), 'weft project set acme --label team=ml')
    .alias('create')
    .description('Create a project, or change its labels')
    .argument('<name>', 'the project')
    .addOption(labelOption())
    .action(lazily(async () => (await import('../commands/set-records.js')).setProject));
  withExamples(project.command('quota'), 'weft project quota acme --vcpu 256 --ram 2Ti --gpu nvidia-h200=8')
    .description("Change the limits given of a project's quota")
    .argument('<name>', 'the project')
    .option('--vcpu <count>', 'the most virtual CPUs', wholeNumber(0, 1e9))
    .option('--ram <size>', 'the most memory', parsedBy(size()))
    .option('--gpu <type=count>', 'the most GPUs of one type (repeatable)', keyValue)
    .option('--microvms <count>', 'the most microVMs, stopped ones too', wholeNumber(0, 1e9))
    .option('--volumes <count>', 'the most volumes', wholeNumber(0, 1e9))
    .option('--storage <size>', 'the most that the sizes of its volumes add up to', parsedBy(size()))
    .option('--weights <size>', 'the most fetched weights of its replicas, each set counted once', parsedBy(size()))
    .option('--clear', 'first remove every limit')
    .action(lazily(async () => (await projects()).setQuota));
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
  forMember(withExamples(project.command('grant'), 'weft project grant acme --group ml-team --role member'))
    .description('Give a user or a group a role in a project')
    .argument('<name>', 'the project')
    .addOption(new Option('--role <role>', 'what they may do').choices(roles).makeOptionMandatory())
    .action(lazily(async () => (await projects()).setMember));
  forMember(withExamples(project.command('revoke'), 'weft project revoke acme --user ana@example.com'))
    .description('Take away the role that "grant" gave a user or a group')
    .argument('<name>', 'the project')
    .action(lazily(async () => (await projects()).setMember));
}
