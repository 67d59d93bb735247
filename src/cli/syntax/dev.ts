import type { Command } from 'commander';
import { z } from 'zod';
import { isLoopback } from '../../resources/addressing.js';
import { issuerSchema } from '../../resources/config.js';
import { addressSchema } from '../../resources/names.js';
import { duration } from '../../resources/quantity.js';
import { lazily, nonEmpty, parsedBy, repeated, withExamples } from '../arguments.js';

const dev = () => import('../commands/dev.js');
const devFolder = () => import('../commands/dev-folder.js');

const loopback = parsedBy(
  addressSchema.refine(isLoopback, 'must be a loopback address, because the dev issuer lets anyone in'),
);
const DIR_HELP = "where the dev cluster's data is kept (default: ~/.local/state/weft/dev)";

export function addDevCommands(program: Command): void {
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
  const drills = {
    kill: "SIGKILL a DC's appliance, and keep it down",
    revive: "Start a DC's appliance again after a kill",
  };
  for (const drill of ['kill', 'revive'] as const) {
    withExamples(command.command(drill), `weft dev ${drill} a`, `weft dev ${drill} b --node`)
      .description(drills[drill])
      .argument('<dc>', 'the DC: a, b or c')
      .option('--node', "the DC's node daemon, and not its appliance")
      .action(lazily(async () => (await devFolder()).drill.bind(undefined, drill)));
  }
  withExamples(command.command('reset'), 'weft dev reset')
    .description("Delete the dev cluster's data, guests' disks included")
    .action(lazily(async () => (await devFolder()).reset));
  // Commander would list all the options of "weft dev" for each of these, and only --dir applies.
  for (const each of command.commands)
    each
      .option(
        '--dir <dir>',
        each.name() === 'reset' ? DIR_HELP : DIR_HELP.replace('default:', "default: WEFT_CONFIG's folder, or"),
        nonEmpty,
      )
      .configureHelp({ ...each.configureHelp(), visibleGlobalOptions: () => [...program.options] });
  withExamples(program.command('doctor'), 'weft doctor', 'weft doctor --config /etc/weft/node.yaml')
    .description('Check this machine, and say how to mend what is wrong')
    .option('--dir <dir>', DIR_HELP, nonEmpty)
    .option('--config <file>', "a node's config file: check the GPUs that it hands to Weft")
    .option(
      '--address <address>',
      'where to check the ports of "weft dev" (default: as last time, or 127.0.0.1)',
      loopback,
    )
    .action(lazily(async () => (await import('../commands/doctor.js')).doctor));
}
