import { type Command, InvalidArgumentError, Option } from 'commander';
import { z } from 'zod';
import { cacheIdSchema, netTestLimits, packageSumSchema, upgradeTimeSchema } from '../../resources/fleet.js';
import { hostActions } from '../../resources/host.js';
import { HOST_BUILD } from '../../resources/image.js';
import { duration } from '../../resources/quantity.js';
import { keyValue, lazily, nonEmpty, parsedBy, repeated, wholeNumber, withExamples } from '../arguments.js';
import { labelOption, withLogOptions } from './options.js';

const setRecords = () => import('../commands/set-records.js');
const hosts = () => import('../commands/hosts.js');
const probes = () => import('../commands/host-probes.js');
const upgrades = () => import('../commands/host-upgrade.js');

/** KEY=VALUE sets, and KEY- removes. */
function change(text: string, earlier: Record<string, string | undefined> = {}): Record<string, string | undefined> {
  if (text.includes('=')) return { ...earlier, ...keyValue(text) };
  if (!/.-$/.test(text)) throw new InvalidArgumentError('must be KEY=VALUE, or KEY- to remove it');
  return { ...earlier, [text.slice(0, -1)]: undefined };
}

function exactlyOne(command: Command, message: string, given: () => unknown[]): Command {
  return command.hook('preAction', () => {
    if (given().filter(Boolean).length !== 1) command.error(`error: ${message}`);
  });
}

function addProbes(host: Command): void {
  withLogOptions(
    withExamples(host.command('logs'), 'weft host logs gpu-a1 -f --tail 20'),
    'keep printing until the daemon stops',
  )
    .description("Print the log of a host's daemon")
    .argument('<name>', 'the host')
    .action(lazily(async () => (await probes()).logs));
  const cache = host.command('cache').description('The images and weights on a host');
  withExamples(cache.command('ls'), 'weft host cache ls gpu-a1')
    .alias('list')
    .description("List a host's images and weights, the largest first")
    .argument('<name>', 'the host')
    .action(lazily(async () => (await probes()).listCache));
  const rm = withExamples(
    cache.command('rm'),
    'weft host cache rm gpu-a1 3f9c0a7be41d',
    'weft host cache rm gpu-a1 --unused',
  );
  exactlyOne(rm, 'give either ids or --unused', () => [rm.args[1], rm.opts().unused])
    .alias('delete')
    .description('Remove images and weights from a host, but none that is in use')
    .argument('<name>', 'the host')
    .argument('[id...]', 'what to remove, from "weft host cache ls"', repeated(parsedBy(cacheIdSchema)))
    .option('--unused', 'remove all that is not in use')
    .action(lazily(async () => (await probes()).evict));
  const { seconds, mbps } = netTestLimits;
  withExamples(host.command('nettest'), 'weft host nettest gpu-a1 gpu-b1 --max-mbps 10000')
    .description('Measure latency and bandwidth from one host to another')
    .argument('<from>', 'the host that sends')
    .argument('<to>', 'the host that receives')
    .option('--seconds <count>', 'how many seconds to send for', wholeNumber(1, seconds.most), seconds.usual)
    .option('--max-mbps <count>', 'send no faster than this, in Mbit/s', wholeNumber(1, mbps.most), mbps.usual)
    .action(lazily(async () => (await probes()).netTest));
}

function addUpgrades(host: Command): void {
  const overHosts = (command: Command): Command =>
    exactlyOne(command, 'give either names of hosts, --label or --all', () => [
      command.args[0],
      command.opts().label,
      command.opts().all,
    ])
      .argument('[name...]', 'the hosts, in the order to take them')
      .addOption(labelOption('instead, the hosts with this label (repeatable)'))
      .option('--all', 'instead, every host')
      .option(
        '--timeout <duration>',
        'how long each host gets to reach the leader, before it goes back',
        parsedBy(upgradeTimeSchema),
        '1m',
      );
  overHosts(
    withExamples(
      host.command('upgrade'),
      'weft host upgrade gpu-a1 --package image',
      'weft host upgrade --all --package image',
    ),
  )
    .description("Upgrade hosts' daemons one at a time, while their guests run on. A host that fails goes back")
    .requiredOption('--package <path>', 'weft-host.tar.gz from "weft appliance build", or its folder', nonEmpty)
    .option('--sha256 <hex>', 'its checksum (default: from the SHA256SUMS beside it)', parsedBy(packageSumSchema))
    .action(lazily(async () => (await upgrades()).upgrade));
  overHosts(withExamples(host.command('rollback'), 'weft host rollback gpu-a1 gpu-a2'))
    .description('Take hosts back to the release that they had before')
    .action(lazily(async () => (await upgrades()).rollBack));
}

export function addHost(host: Command): void {
  host.commands
    .find((command) => command.name() === 'rm')
    ?.description('Delete hosts, and revoke their certificates')
    .option('--force', 'even one that has microVMs, because the machine is gone for good');
  for (const action of ['cordon', 'uncordon'] as const) {
    withExamples(host.command(action), `weft host ${action} gpu-a1`)
      .description(hostActions[action])
      .argument('<name>', 'the host')
      .action(lazily(async () => (await hosts()).setCordon.bind(undefined, action)));
  }
  withExamples(host.command('drain'), 'weft host drain gpu-a1 --timeout 10m --force')
    .description(`${hostActions.drain}; then wait until nothing runs there`)
    .argument('<name>', 'the host')
    .option(
      '--timeout <duration>',
      'how long to wait; the drain goes on after it',
      parsedBy(duration('0s', '7d')),
      '5m',
    )
    .option('--force', 'after --timeout, stop the microVMs that block it; their disks are kept')
    .action(lazily(async () => (await hosts()).drain));
  const strays = () => import('../commands/strays.js');
  withExamples(host.command('strays'), 'weft host strays', 'weft host strays gpu-a1')
    .description('List the guests that a new or restored cluster has no record of, on one host or all')
    .argument('[name]', 'the host (default: every host)')
    .action(lazily(async () => (await strays()).listStrays));
  withExamples(host.command('discard'), 'weft host discard gpu-a1 3f9c0a7be41d5a6c8e02')
    .description('Stop a stray, and delete its scratch disk')
    .argument('<name>', 'the host')
    .argument('<id>', 'the stray, from "weft host strays"')
    .action(lazily(async () => (await strays()).discardStray));
  withExamples(host.command('set'), 'weft host set gpu-a1 --az a --rack r1')
    .description('Create a host, or change the fields given')
    .argument('<name>', 'the host')
    .option('--az <az>', 'its AZ; a new host needs it')
    .option('--rack <rack>', 'its rack')
    .addOption(labelOption())
    .action(lazily(async () => (await setRecords()).setHost));
  withExamples(host.command('token'), 'weft host token gpu-a1 > join.token')
    .description('Print a token with which a host joins, once')
    .argument('<name>', 'the host')
    .option('--ttl <duration>', 'how long it is good for', parsedBy(duration('1s', '30d')), '1h')
    .action(lazily(async () => (await hosts()).hostToken));
  withExamples(host.command('label'), 'weft host label gpu-a1 fabric=ib spare-')
    .description("Set and remove a host's labels")
    .argument('<name>', 'the host')
    .argument('<change...>', 'KEY=VALUE, or KEY- to remove it', change)
    .action(lazily(async () => (await hosts()).labelHost));
  withExamples(host.command('engine'), 'weft host engine gpu-a1 vllm=vllm/vllm-openai:v0.11.0 llama.cpp-')
    .description(`Show or choose what models with the image ${HOST_BUILD} run on a host`)
    .argument('<name>', 'the host')
    .argument('[change...]', 'ENGINE=IMAGE, or ENGINE- to remove it', change)
    .action(lazily(async () => (await hosts()).setEngineBuilds));
  addProbes(host);
  addUpgrades(host);
}

export function addHold(hold: Command): void {
  const set = withExamples(
    hold.command('set'),
    "weft hold set pdu --az a --rack r1 --reason 'new PDU' --for 4h",
    "weft hold set fan --host gpu-a1 --reason 'a fan is loud'",
  );
  const time = z.iso.datetime({ offset: true, error: 'must be a time with its zone, such as 2030-01-31T18:00:00Z' });
  exactlyOne(set, 'give either --az, with or without --rack, or --host', () => [set.opts().az, set.opts().host])
    .description('Create or replace a hold')
    .argument('<name>', 'the hold')
    .option('--az <az>', 'keep new microVMs out of this AZ')
    .addOption(new Option('--rack <rack>', 'only this rack of the AZ').conflicts('host'))
    .option('--host <host>', 'instead, keep them off this host')
    .requiredOption('--reason <text>', 'why it is held, for other admins to read')
    .addOption(
      new Option('--for <duration>', 'end it after this long (default: when it is deleted)')
        .argParser(parsedBy(duration('1s', '365d')))
        .conflicts('until'),
    )
    .option('--until <time>', 'end it at this time, such as 2030-01-31T18:00:00Z', parsedBy(time))
    .addOption(labelOption())
    .action(lazily(async () => (await setRecords()).setHold));
}

export function addPowerBudget(budget: Command): void {
  withExamples(budget.command('set'), 'weft power-budget set r1 --az a --rack r1 --watts 30000')
    .description('Create a power budget, or change the fields given')
    .argument('<name>', 'the power budget')
    .option('--az <az>', 'the AZ that it limits; a new budget needs it')
    .option('--rack <rack>', 'only this rack of the AZ')
    .option('--watts <count>', 'what its microVMs may draw together; a new budget needs it', wholeNumber(0, 1e9))
    .addOption(labelOption())
    .action(lazily(async () => (await setRecords()).setPowerBudget));
}
