import type { Command } from 'commander';
import { nameSchema } from '../../resources/names.js';
import { duration } from '../../resources/quantity.js';
import { DEFAULT_MAX_QUEUE_TIME, MOST_RETRIES, resultsSizeSchema, timeLimitSchema } from '../../resources/task.js';
import { lazily, parsedBy, repeated, wholeNumber, withExamples } from '../arguments.js';
import { labelOption, withLogOptions, withWait } from './options.js';
import { volumeOption, withChart, withTemplate } from './template.js';

const tasks = () => import('../commands/tasks.js');

export function addTask(task: Command): void {
  withExamples(
    withChart(withTemplate(task.command('run'))),
    "weft task run hello --image busybox --flavor tiny --wait -- sh -c 'date > $NVCT_RESULTS_DIR/date.txt'",
    'weft task run train --image trainer --flavor ai-h200 -v corpus:/in:ro --retries 2 --max-run-time 8h',
  )
    .usage('<name> (--image <image> --flavor <flavor> | --chart <chart>) [options] [-- command...]')
    .description('Queue a task')
    .argument('<name>', 'a name for the task')
    .argument('[command...]', "after --, in place of the image's cmd")
    .hook('preAction', (command) => {
      const given = command.opts();
      const missing = ['image', 'flavor'].find((name) => given[name] === undefined);
      if (missing && !given.chart)
        command.error(`error: required option '--${missing} <${missing}>' not specified, nor --chart`);
    })
    .addOption(volumeOption())
    .option('--az <az>', 'only hosts of this AZ (repeatable)', repeated(parsedBy(nameSchema)))
    .option('--retries <count>', 'how often to try again after a failure (default: 0)', wholeNumber(0, MOST_RETRIES))
    .option('--max-run-time <duration>', 'how long an attempt may run (default: no limit)', parsedBy(timeLimitSchema))
    .option(
      '--max-queue-time <duration>',
      `how long an attempt may take to start its command (default: ${DEFAULT_MAX_QUEUE_TIME})`,
      parsedBy(timeLimitSchema),
    )
    .option(
      '--max-results-size <size>',
      "how much of its results folder to keep (default: the cluster's limit)",
      parsedBy(resultsSizeSchema),
    )
    .addOption(labelOption())
    .option('--wait', 'wait until it has finished, and fail unless it completed')
    .option('--timeout <duration>', 'how long --wait waits (default: no limit)', parsedBy(duration('1s', '7d')))
    .action(lazily(async () => (await tasks()).run));
  withLogOptions(
    withExamples(task.command('logs'), 'weft task logs train -f --tail 20'),
    'keep printing until it has finished',
  )
    .description("Print a task's console, also after its guest is gone")
    .argument('<name>', 'the task')
    .action(lazily(async () => (await tasks()).logs));
  withWait(withExamples(task.command('cancel'), 'weft task cancel train --wait'), 'its guest is gone')
    .description('Cancel a task, and keep what it has in its results folder')
    .argument('<name>', 'the task')
    .action(lazily(async () => (await tasks()).cancel));
  withExamples(task.command('results'), 'weft task results train ./out', 'weft task results train --tar > out.tar')
    .description("Download a task's results folder")
    .argument('<name>', 'the task')
    .argument('[folder]', 'where to unpack it (default: ./NAME-results)')
    .option('--tar', 'write it to stdout as a tar instead')
    .hook('preAction', (command) => {
      if (command.opts().tar && (command.args.length > 1 || process.stdout.isTTY))
        command.error('error: --tar writes to stdout: name no folder, and send it to a file or a pipe');
    })
    .action(lazily(async () => (await tasks()).results));
}
