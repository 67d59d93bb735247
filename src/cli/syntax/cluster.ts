import type { Command } from 'commander';
import { z } from 'zod';
import { lineSchema, nameSchema } from '../../resources/names.js';
import { duration } from '../../resources/quantity.js';
import { lazily, nonEmpty, parsedBy, withExamples } from '../arguments.js';
import { withLogOptions } from './options.js';

const cluster = () => import('../commands/cluster.js');
const appliance = () => import('../commands/appliance.js');

const FILE = ['-f, --file <file>', 'the cluster file', nonEmpty] as const;

function fromFolder(parent: Command, name: string, description: string, example: string): Command {
  return withExamples(parent.command(name), example)
    .description(description)
    .requiredOption('--dir <dir>', 'the folder from "weft cluster init"', nonEmpty);
}

function rolling(command: Command): Command {
  return command
    .option(
      '--timeout <duration>',
      'how long an appliance gets to become ready, before it is rolled back',
      parsedBy(duration('1s', '1h')),
      '5m',
    )
    .option('--force', 'go on although another DC is down, at the risk of the quorum');
}

export function addClusterCommands(parent: Command): void {
  withExamples(parent.command('init'), 'weft cluster init -f cluster.yaml --out prod')
    .description('Check the cluster file, and write the keys, a bundle for each DC and a client config')
    .requiredOption(...FILE)
    .requiredOption('--out <dir>', 'where to write them', nonEmpty)
    .option('--new-appliances', 'keep the keys, but allow other names, addresses and ports than before')
    .action(lazily(async () => (await cluster()).init));
  fromFolder(
    parent,
    'token',
    'Print an admin token that needs no issuer. Every call with it is audited',
    'export WEFT_TOKEN=$(weft cluster token --dir prod)',
  )
    .option('--ttl <duration>', 'how long it is good for', parsedBy(duration('1s', '24h')), '1h')
    .option(
      '--sub <name>',
      'your name in the audit log (default: your login)',
      parsedBy(lineSchema(200).min(1, 'must not be empty')),
    )
    .action(lazily(async () => (await cluster()).token));
  fromFolder(
    parent,
    'add-host',
    'Write the bundle with which one more host joins',
    'weft cluster add-host gpu-a2 --dir prod --az a --address 192.0.2.40 --out gpu-a2',
  )
    .argument('<name>', 'a name for the host', parsedBy(nameSchema))
    .requiredOption('--address <address>', 'its IPv4 address', parsedBy(z.ipv4('must be an IPv4 address')))
    .requiredOption('--az <az>', 'its AZ, which is the name of its DC', parsedBy(nameSchema))
    .option('--rack <rack>', 'its rack', parsedBy(nameSchema))
    .requiredOption('--out <dir>', 'where to write the bundle', nonEmpty)
    .option('--ttl <duration>', 'how long the host has to join', parsedBy(duration('1s', '30d')), '1h')
    .action(lazily(async () => (await cluster()).addHost));
  rolling(
    fromFolder(
      parent,
      'upgrade',
      'Roll out a new image, one DC at a time',
      'weft cluster upgrade --dir prod --appliance image-2',
    ),
  )
    .requiredOption('--appliance <dir>', 'the folder from "weft appliance build"', nonEmpty)
    .action(lazily(async () => (await cluster()).upgrade));
  rolling(
    fromFolder(
      parent,
      'apply',
      'Roll out a changed cluster file, one DC at a time',
      'weft cluster apply -f cluster.yaml --dir prod',
    ),
  )
    .requiredOption(...FILE)
    .action(lazily(async () => (await cluster()).apply));
}

export function addApplianceCommands(parent: Command): void {
  const onHost = (name: string, description: string): Command =>
    parent
      .command(name)
      .description(description)
      .option('--dir <dir>', "the node daemon's folder", nonEmpty, '/var/lib/weft');
  withLogOptions(
    withExamples(
      onHost('logs', "Print the log of this host's appliance. It needs no quorum, nor even the daemon"),
      'weft appliance logs --follow --tail 50',
    ),
    'keep printing, across restarts',
  ).action(lazily(async () => (await appliance()).logs));
  withExamples(
    onHost('stop', "Shut this host's appliance down, once the daemon is stopped. The next daemon boots it again"),
    'systemctl stop weft-node && weft appliance stop',
  ).action(lazily(async () => (await appliance()).stop));
  withExamples(
    onHost('reset', "Shut this host's appliance down and set its data disk aside, so that it boots blank"),
    'systemctl stop weft-node && weft appliance reset',
  ).action(lazily(async () => (await appliance()).reset));
}
