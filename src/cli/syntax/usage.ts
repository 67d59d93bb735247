import type { Command } from 'commander';
import { nameSchema } from '../../resources/names.js';
import { groupsSchema, momentSchema, usageGroups } from '../../resources/usage-report.js';
import { lazily, nonEmpty, parsedBy, withExamples } from '../arguments.js';

export function addUsageCommand(program: Command): void {
  withExamples(
    program.command('usage'),
    'weft usage',
    'weft usage --since 7d --by day,model',
    'weft usage --all-projects --since 2026-01-01 --until 2026-02-01 --by project -o json',
  )
    .description("Show the requests, tokens and GPU time of the project's models")
    .option(
      '--since <when>',
      'from then on: a duration before now, a date in UTC, or a time (default: 24h before --until)',
      parsedBy(momentSchema),
    )
    .option('--until <when>', 'up to then, in the same forms as --since (default: now)', parsedBy(momentSchema))
    .option('--by <groups>', `group by some of ${usageGroups.join(', ')} (default: key,model)`, parsedBy(groupsSchema))
    .option('--key <name>', "only this API key's calls, or this user's", nonEmpty)
    .option('--model <name>', 'only this model, by its name and not an alias', parsedBy(nameSchema))
    .option('--tag <tag>', 'only calls that had this tag', nonEmpty)
    .option('-A, --all-projects', 'of every project, for a cluster admin')
    .action(lazily(async () => (await import('../commands/usage.js')).usage));
}
