// The options that functions and models have alike.

import type { Command } from 'commander';
import { nameSchema } from '../../resources/names.js';
import { duration } from '../../resources/quantity.js';
import { rateSchema } from '../../resources/rate.js';
import { parsedBy, repeated, wholeNumber } from '../arguments.js';
import { withLogOptions } from './options.js';

interface Defaults {
  startTime: string;
  concurrency: number;
  idle: string;
  timeout: string;
  drainTime: string;
}

export function withPool(command: Command, { startTime, concurrency, idle, timeout, drainTime }: Defaults): Command {
  return command
    .option(
      '--start-time <duration>',
      `how long a replica may take to get healthy (default: ${startTime})`,
      parsedBy(duration('1s', '1d')),
    )
    .option('--min <count>', 'replicas that always run (default: 0)', wholeNumber(0, 1000))
    .option('--max <count>', 'the most replicas (default: --min, or 1)', wholeNumber(1, 1000))
    .option('--concurrency <count>', `calls at once on one replica (default: ${concurrency})`, wholeNumber(1, 10_000))
    .option(
      '--idle <duration>',
      `how long a replica above --min may go without a call (default: ${idle})`,
      parsedBy(duration('1s', '7d')),
    )
    .option(
      '--call-timeout <duration>',
      `how long a call may go without a byte either way (default: ${timeout})`,
      parsedBy(duration('1s', '1d')),
    )
    .option(
      '--drain-time <duration>',
      `how long a replica that is to stop may finish its calls (default: ${drainTime})`,
      parsedBy(duration('0s', '1d')),
    )
    .option('--az <az>', 'only hosts of this AZ (repeatable)', repeated(parsedBy(nameSchema)))
    .option('--rate-limit <rates>', 'limit the calls of all callers together, such as 10-S,500-H', parsedBy(rateSchema))
    .option('--caller-rate-limit <rates>', 'limit the calls of each user or API key', parsedBy(rateSchema));
}

export function withReplicaLogs(command: Command): Command {
  return withLogOptions(command, 'keep printing').option(
    '--replica <name>',
    'only this replica, from "weft microvm ls"',
    parsedBy(nameSchema),
  );
}

/** For a command that also changes what is there, and so needs no option each time. */
export function neededOnlyFor(command: Command, what: string): void {
  for (const option of command.options.filter(({ mandatory }) => mandatory))
    option.makeOptionMandatory(false).description += `; ${what} needs it`;
}
