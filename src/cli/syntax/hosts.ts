import { type Command, InvalidArgumentError, Option } from 'commander';
import { z } from 'zod';
import { cacheIdSchema, netTestLimits, sha256Schema, upgradeTimeSchema } from '../../resources/fleet.js';
import { hostActions } from '../../resources/host.js';
import { HOST_BUILD } from '../../resources/image.js';
import { duration } from '../../resources/quantity.js';
import { keyValue, lazily, nonEmpty, parsedBy, repeated, wholeNumber, withExamples } from '../arguments.js';
import { labelOption } from './options.js';

const catalogues = () => import('../commands/catalogues.js');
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
  withExamples(host.command('logs <name>'), 'weft host logs gpu-a1 -f --tail 20')
    .description("Print the log of a host's daemon")
    .option('-f, --follow', 'keep printing until the daemon stops')
    .option('-n, --tail <lines>', 'start this many lines from the end', wholeNumber(0, 1_000_000))
    .action(lazily(async () => (await probes()).logs));
  const cache = host.command('cache').description('The images and weights on a host');
  withExamples(cache.command('ls <name>'), 'weft host cache ls gpu-a1')
    .description('List them, the largest first')
    .action(lazily(async () => (await probes()).listCache));
  const rm = withExamples(
    cache.command('rm'),
    'weft host cache rm gpu-a1 3f9c0a7be41d',
    'weft host cache rm gpu-a1 --unused',
  );
  exactlyOne(rm, 'give either ids or --unused', () => [rm.args[1], rm.opts().unused])
    .description('Remove some, but none that is in use')
    .argument('<name>', 'the host')
    .argument('[id...]', 'from "weft host cache ls"', repeated(parsedBy(cacheIdSchema)))
    .option('--unused', 'all that is not in use')
    .action(lazily(async () => (await probes()).evict));
  const { seconds, mbps } = netTestLimits;
  withExamples(host.command('nettest <from> <to>'), 'weft host nettest gpu-a1 gpu-b1 --max-mbps 10000')
    .description('Measure latency and bandwidth from one host to another')
    .option('--seconds <count>', 'how long it sends', wholeNumber(1, seconds.most), seconds.usual)
    .option('--max-mbps <count>', 'it sends no faster, in Mbit/s', wholeNumber(1, mbps.most), mbps.usual)
    .action(lazily(async () => (await probes()).netTest));
}

function addUpgrades(host: Command): void {
  const overHosts = (command: Command): Command =>
    exactlyOne(command, 'give either names of hosts, --label or --all', () => [
      command.args[0],
      command.opts().label,
      command.opts().all,
    ])
      .argument('[name...]', 'hosts, in the order to take them')
      .addOption(labelOption('those with this label (repeatable)'))
      .option('--all', 'every host')
      .option('--timeout <duration>', 'how long each gets to reach the leader', parsedBy(upgradeTimeSchema), '1m');
  overHosts(
    withExamples(
      host.command('upgrade'),
      'weft host upgrade gpu-a1 --package image',
      'weft host upgrade --all --package image',
    ),
  )
    .description("Upgrade hosts' daemons one at a time, while their guests run on. A host that fails goes back")
    .requiredOption('--package <path>', 'weft-host.tar.gz from "weft appliance build", or its folder', nonEmpty)
    .option('--sha256 <hex>', 'its checksum (default: from the SHA256SUMS beside it)', parsedBy(sha256Schema))
    .action(lazily(async () => (await upgrades()).upgrade));
  overHosts(withExamples(host.command('rollback'), 'weft host rollback gpu-a1 gpu-a2'))
    .description('Take hosts back to the release that they had before')
    .action(lazily(async () => (await upgrades()).rollBack));
}

export function addHost(host: Command): void {
  const hosts = () => import('../commands/hosts.js');
  host.commands
    .find((command) => command.name() === 'rm')
    ?.description('Delete a host, and revoke its certificate')
    .option('--force', 'even if it has microVMs, because the machine is gone for good');
  for (const action of ['cordon', 'uncordon'] as const) {
    withExamples(host.command(`${action} <name>`), `weft host ${action} gpu-a1`)
      .description(hostActions[action])
      .action(lazily(async () => (await hosts()).setCordon.bind(undefined, action)));
  }
  withExamples(host.command('drain <name>'), 'weft host drain gpu-a1 --deadline 10m --force')
    .description(`${hostActions.drain}; then wait until nothing runs there`)
    .option('--deadline <duration>', 'how long to wait', parsedBy(duration('0s', '7d')), '5m')
    .option('--force', 'at the deadline, stop the microVMs that block it; their disks are kept')
    .action(lazily(async () => (await hosts()).drain));
  const strays = () => import('../commands/strays.js');
  withExamples(host.command('strays [name]'), 'weft host strays', 'weft host strays gpu-a1')
    .description('List the guests that a new or restored cluster has no record of, on one host or all')
    .action(lazily(async () => (await strays()).listStrays));
  withExamples(host.command('discard'), 'weft host discard gpu-a1 3f9c0a7be41d5a6c8e02')
    .description('Stop a stray, and delete its scratch disk')
    .argument('<name>', 'the host')
    .argument('<id>', 'from "weft host strays"')
    .action(lazily(async () => (await strays()).discardStray));
  withExamples(host.command('set <name>'), 'weft host set gpu-a1 --az a --rack r1')
    .description('Create a host, or change the fields given')
    .option('--az <az>', 'its availability zone; a new host needs it')
    .option('--rack <rack>', 'its rack')
    .addOption(labelOption())
    .action(lazily(async () => (await catalogues()).setHost));
  withExamples(host.command('token <name>'), 'weft host token gpu-a1 > join.token')
    .description('Print a token with which a host joins, once')
    .option('--ttl <duration>', 'how long it is good for', parsedBy(duration('1s', '30d')), '1h')
    .action(lazily(async () => (await catalogues()).hostToken));
  withExamples(host.command('label'), 'weft host label gpu-a1 fabric=ib spare-')
    .description("Set and remove a host's labels")
    .argument('<name>', 'the host')
    .argument('<change...>', 'KEY=VALUE, or KEY- to remove it', change)
    .action(lazily(async () => (await catalogues()).labelHost));
  withExamples(host.command('engine'), 'weft host engine gpu-a1 vllm=vllm/vllm-openai:v0.11.0 llama.cpp-')
    .description(`Show or choose what models with the image ${HOST_BUILD} run on a host`)
    .argument('<name>', 'the host')
    .argument('[change...]', 'ENGINE=IMAGE, or ENGINE- to remove it', change)
    .action(lazily(async () => (await catalogues()).setEngineBuilds));
  addProbes(host);
  addUpgrades(host);
}

export function addHold(hold: Command): void {
  const set = withExamples(
    hold.command('set <name>'),
    "weft hold set pdu --az a --rack r1 --reason 'new PDU' --for 4h",
    "weft hold set fan --host gpu-a1 --reason 'a fan is loud'",
  );
  const time = z.iso.datetime({ offset: true, error: 'must be a time with its zone, such as 2030-01-31T18:00:00Z' });
  exactlyOne(set, 'give either --az, with or without --rack, or --host', () => [set.opts().az, set.opts().host])
    .description('Create or replace a hold')
    .option('--az <az>', 'an availability zone')
    .addOption(new Option('--rack <rack>', 'only this rack of it').conflicts('host'))
    .option('--host <host>', 'one host')
    .requiredOption('--reason <text>', 'why, for other admins')
    .addOption(
      new Option('--for <duration>', 'end it after this long')
        .argParser(parsedBy(duration('1s', '365d')))
        .conflicts('until'),
    )
    .option('--until <time>', 'end it then', parsedBy(time))
    .addOption(labelOption())
    .action(lazily(async () => (await catalogues()).setHold));
}

export function addPowerBudget(budget: Command): void {
  withExamples(budget.command('set <name>'), 'weft power-budget set r1 --az a --rack r1 --watts 30000')
    .description('Create a budget, or change the fields given')
    .option('--az <az>', 'an availability zone; a new budget needs it')
    .option('--rack <rack>', 'only this rack of it')
    .option('--watts <count>', 'what its microVMs may draw together; a new budget needs it', wholeNumber(0, 1e9))
    .addOption(labelOption())
    .action(lazily(async () => (await catalogues()).setPowerBudget));
}
