import type { Command } from 'commander';
import { lockTtlSchema } from '../../resources/lock.js';
import { lazily, parsedBy, withExamples } from '../arguments.js';

const locks = () => import('../commands/locks.js');

export function addLockCommands(program: Command): void {
  const lock = program
    .command('lock')
    .alias('locks')
    .description('A lease that one holder has at a time, across all DCs');
  withExamples(lock.command('run'), "weft lock run backup -- sh -c 'echo token $WEFT_FENCING_TOKEN; sleep 5'")
    .usage('<name> [options] -- command...')
    .description('Run a command while holding a lock, and stop it if the lock is lost')
    .argument('<name>', 'the lock')
    .argument('<command...>', 'after --, the program to run on this machine, and its arguments')
    .option('--ttl <duration>', 'how long the lock outlives its last renewal', parsedBy(lockTtlSchema), '10s')
    .option('--no-wait', 'fail if the lock is held, instead of waiting for it')
    .action(lazily(async () => (await locks()).run));
  withExamples(lock.command('ls'), 'weft lock ls')
    .alias('list')
    .description('List the locks that are held')
    .action(lazily(async () => (await locks()).list));
}
