import type { Command } from 'commander';
import { z } from 'zod';
import { lazily, parsedBy, withExamples } from '../arguments.js';

const backups = () => import('../commands/backups.js');

const fileName = parsedBy(z.string().min(1, 'must not be empty'));

export function addBackupCommands(cluster: Command): void {
  withExamples(cluster.command('backup'), 'weft cluster backup --out prod-2026-03-01.backup')
    .description('Write every record and imported image to one file')
    .requiredOption('--out <file>', 'replaced only once the new backup is whole, and never by an empty one', fileName)
    .option('--without-quorum', 'take what a surviving appliance has, and say what is missing')
    .action(lazily(async () => (await backups()).backUp));
  withExamples(
    cluster.command('restore'),
    'weft cluster restore prod-2026-03-01.backup',
    'weft cluster restore prod-2026-03-01.backup --check',
  )
    .description('Fill new appliances from a backup, and adopt the guests that still run')
    .argument('<file>', 'the backup', fileName)
    .option('--check', 'only verify the file; this needs no cluster')
    .action(lazily(async () => (await backups()).restore));
}
