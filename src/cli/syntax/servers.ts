import { type Command, Option } from 'commander';
import { z } from 'zod';
import { isLoopback } from '../../resources/addressing.js';
import { issuerSchema } from '../../resources/config.js';
import { addressSchema } from '../../resources/names.js';
import { duration } from '../../resources/quantity.js';
import { lazily, nonEmpty, parsedBy, repeated, withExamples } from '../arguments.js';
import { addBackupCommands } from './backups.js';
import { addApplianceCommands, addClusterCommands } from './cluster.js';
import { addPackagingCommands } from './packaging.js';

const dev = () => import('../commands/dev.js');
const devFolder = () => import('../commands/dev-folder.js');

const loopback = parsedBy(
  addressSchema.refine(isLoopback, 'must be a loopback address, because the dev issuer lets anyone in'),
);
const DIR_HELP = 'where the data is kept (default: ~/.local/state/weft/dev)';

function addDev(program: Command): void {
  const command = withExamples(
    program.command('dev'),
    'weft dev',
    'weft dev --dcs 3',
    'weft dev --dir /tmp/second --address 127.0.1.1',
  )
    .description('Run a whole cluster on this machine, until Ctrl-C')
    .option('--dir <dir>', DIR_HELP, nonEmpty)
    .option('--address <address>', 'a loopback address to listen on (default: as last time, or 127.0.0.1)', loopback)
    .option(
      '--dcs <count>',
      '1 or 3 DCs, on consecutive addresses (default: as last time, or 1)',
      parsedBy(z.enum(['1', '3'], 'must be 1 or 3').transform(Number)),
    )
    .option('--oidc-issuer <url>', 'trust this issuer instead of the embedded one', parsedBy(issuerSchema))
    .option('--allow-egress', 'let guests reach whatever this machine can, its loopback included')
    .action(lazily(async () => (await dev()).runDev));
  withExamples(
    command.command('token'),
    'WEFT_TOKEN=$(weft dev token --sub ana --group weft:project:default:viewer) weft whoami',
  )
    .description('Print an access token from the embedded issuer')
    .requiredOption('--sub <name>', 'who it is for', nonEmpty)
    .option('--group <group>', 'a group that they are in (repeatable)', repeated(nonEmpty))
    .option('--ttl <duration>', 'how long it is good for', parsedBy(duration('1s', '365d')), '12h')
    .action(lazily(async () => (await devFolder()).token));
  const drills = { kill: "SIGKILL a DC's appliance, and keep it down", revive: 'Start again what "kill" stopped' };
  for (const drill of ['kill', 'revive'] as const) {
    withExamples(command.command(`${drill} <dc>`), `weft dev ${drill} a`, `weft dev ${drill} b --node`)
      .description(drills[drill])
      .option('--node', "the DC's node daemon instead")
      .action(lazily(async () => (await devFolder()).drill.bind(undefined, drill)));
  }
  command
    .command('reset')
    .description("Delete the dev cluster's data, guests' disks included")
    .action(lazily(async () => (await devFolder()).reset));
}

export function addServerCommands(program: Command): void {
  addDev(program);
  program
    .command('status')
    .description('Show each DC, the leader, lag and hosts')
    .action(lazily(async () => (await import('../commands/status.js')).status));
  program
    .command('doctor')
    .description('Check this machine, and say how to mend what is wrong')
    .option('--dir <dir>', DIR_HELP, nonEmpty)
    .option('--config <file>', "a node's config file: check the GPUs that it hands to Weft")
    .option('--address <address>', 'where to check the ports of "weft dev"', loopback)
    .action(lazily(async () => (await import('../commands/doctor.js')).doctor));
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
