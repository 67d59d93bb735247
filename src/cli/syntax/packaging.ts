import type { Command } from 'commander';
import { lazily, nonEmpty, withExamples } from '../arguments.js';

export function addPackagingCommands(appliance: Command, node: Command): void {
  withExamples(
    appliance.command('build'),
    'weft appliance build --out image',
    'weft appliance build --out image --node /opt/node-24/bin/node',
  )
    .description('Build the appliance image and the host package. It needs apt, and no root')
    .requiredOption('--out <dir>', 'where to write them: a new or empty folder, or an image to replace', nonEmpty)
    .option('--node <path>', 'the Node program to put in them (default: the one that runs this)', nonEmpty)
    .option('--no-host-package', 'build only the image')
    .action(lazily(async () => (await import('../commands/appliance-build.js')).buildAppliance));
  withExamples(
    node.command('install'),
    'weft-host/bin/weft node install --bundle prod/a --appliance image',
    'weft-host/bin/weft node install    # upgrade a host, from a newer package',
  )
    .description('Install or upgrade the host package that this runs from, under systemd. Guests keep running')
    .option('--bundle <dir>', "this host's bundle (default: the installed one)", nonEmpty)
    .option('--appliance <dir>', "the image, for a DC's bundle (default: the installed one)", nonEmpty)
    .option('--dir <dir>', "where the host's state is kept (default: as last time, or /var/lib/weft)", nonEmpty)
    .option('--root <prefix>', 'install into this folder as if it were /, and start nothing', nonEmpty)
    .option('--no-start', 'enable the units, but do not start or restart the daemon')
    .action(lazily(async () => (await import('../commands/node-install.js')).installNode));
  withExamples(node.command('stop-guests'), 'weft node stop-guests --dir /var/lib/weft')
    .description("Shut down this host's guests, and then its appliance. The daemon must be stopped")
    .requiredOption('--dir <dir>', "the node daemon's folder", nonEmpty)
    .action(lazily(async () => (await import('../commands/node-stop-guests.js')).stopGuests));
}
