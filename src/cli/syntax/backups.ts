import type { Command } from 'commander';
import { lazily, nonEmpty, withExamples } from '../arguments.js';

const backups = () => import('../commands/backups.js');

export function addBackupCommands(cluster: Command): void {
  withExamples(cluster.command('backup'), 'weft cluster backup --out prod-2026-03-01.backup')
    .description('Write every record and imported image to one file')
    .requiredOption(
      '--out <file>',
      'where to write it; an old one is replaced only by a whole one that is not empty',
      nonEmpty,
    )
    .option('--without-quorum', 'take what a surviving appliance has, and say what is missing')
    .action(lazily(async () => (await backups()).backUp));
  withExamples(
    cluster.command('restore'),
    'weft cluster restore prod-2026-03-01.backup',
    'weft cluster restore prod-2026-03-01.backup --check',
  )
    .description('Fill new appliances from a backup, and adopt the guests that still run')
    .argument('<file>', 'the backup', nonEmpty)
    .option('--check', 'only verify the file; this needs no cluster')
    .action(lazily(async () => (await backups()).restore));
}
