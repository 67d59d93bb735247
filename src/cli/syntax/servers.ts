import { type Command, Option } from 'commander';
import { lazily, nonEmpty, withExamples } from '../arguments.js';
import { addBackupCommands } from './backups.js';
import { addApplianceCommands, addClusterCommands } from './cluster.js';
import { addPackagingCommands } from './packaging.js';

export function addServerCommands(program: Command): void {
  withExamples(program.command('status'), 'weft status')
    .description('Show each DC, the leader, lag and hosts')
    .action(lazily(async () => (await import('../commands/status.js')).status));
  withExamples(program.command('agent'), 'weft agent --config /etc/weft/agent.yaml')
    .description('Run one appliance: DNS, the gateway, the scheduler, etcd and NATS')
    .option('--config <file>', 'its config file', '/etc/weft/agent.yaml')
    .action(lazily(async () => (await import('../commands/agent.js')).runAgent));
  const node = program.command('node').description('The daemon on every host');
  withExamples(
    node.command('run'),
    'weft node run --bundle prod/a --appliance image --dir /var/lib/weft',
    'weft node run --config /etc/weft/node.yaml --dir /var/lib/weft',
  )
    .description("Run this host's microVMs. Stopping it leaves them running")
    .option('--config <file>', 'its config file', '/etc/weft/node.yaml')
    .addOption(
      new Option('--bundle <dir>', 'instead, a bundle from "weft cluster init" or "add-host"')
        .argParser(nonEmpty)
        .conflicts('config'),
    )
    .option('--appliance <dir>', 'the image from "weft appliance build", for a DC\'s bundle', nonEmpty)
    .requiredOption('--dir <dir>', "where the host's identity and its guests' disks are kept", nonEmpty)
    .action(lazily(async () => (await import('../commands/node.js')).runNode));
  const appliance = program
    .command('appliance')
    .description('Build the appliance image, and tend the appliance on this host');
  const cluster = program.command('cluster').description('Set up a cluster of appliances, and operate it');
  addPackagingCommands(appliance, node);
  addApplianceCommands(appliance);
  addClusterCommands(cluster);
  addBackupCommands(cluster);
}
