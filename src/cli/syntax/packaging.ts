import type { Command } from 'commander';
import { z } from 'zod';
import { lazily, parsedBy, withExamples } from '../arguments.js';

const nonEmpty = parsedBy(z.string().min(1, 'must not be empty'));

export function addPackagingCommands(appliance: Command, _node: Command): void {
  withExamples(
    appliance.command('build'),
    'weft appliance build --out image',
    'weft appliance build --out image --node /opt/node-24/bin/node',
  )
    .description('Build the appliance image and the host package. It needs apt, and no root')
    .requiredOption('--out <dir>', 'a new or empty folder, or an image to replace', nonEmpty)
    .option('--node <path>', 'the Node program to put in them (default: the one that runs this)', nonEmpty)
    .option('--no-host-package', 'build only the image')
    .action(lazily(async () => (await import('../commands/appliance-build.js')).buildAppliance));
}
