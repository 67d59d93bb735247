import { planRecords } from '../../placement/plan.js';
import type { Applied } from '../../resources/manifest.js';
import { plain } from '../../resources/plain-text.js';
import { parseSize } from '../../resources/quantity.js';
import { recordId } from '../../resources/stored.js';
import type { Globals } from '../context.js';
import { readManifests } from '../manifests.js';
import { print, printTable } from '../output.js';
import { tell } from '../terminal.js';

type Options = Globals & { file: string[]; maxSize: string };

async function connectAndRead(options: Options) {
  const { client, project } = await (await import('../context.js')).openContext(options);
  return { client, records: await readManifests(options.file, project, parseSize(options.maxSize)) };
}

function describe({ kind, action, diff = [], phase, host, reason, ...target }: Applied['results'][number]): string {
  const show = (value: unknown): string => (value === undefined ? '(none)' : JSON.stringify(value));
  const state = phase ? ` (${phase}${host ? ` on ${host}` : ''}${reason ? `: ${reason}` : ''})` : '';
  const changes = diff.map(({ field, from, to }) => `\n  ${field}: ${show(from)} -> ${show(to)}`);
  return `${kind.toLowerCase()} ${recordId(target)} ${action}${state}${changes.join('')}`;
}

export async function apply(options: Options & { dryRun?: boolean }): Promise<void> {
  const { client, records } = await connectAndRead(options);
  const applied = await client.apply(records, { dryRun: options.dryRun });
  print(options.output, applied, () => console.log(plain(applied.results.map(describe).join('\n'))));
  if (options.dryRun) tell('This was a dry run: nothing was changed.');
}

export async function plan(options: Options & { live?: boolean }): Promise<void> {
  const project = options.project ?? (process.env.WEFT_PROJECT || 'default');
  const result = options.live
    ? await connectAndRead(options).then(({ client, records }) => client.plan(records))
    : planRecords(await readManifests(options.file, project, parseSize(options.maxSize)));
  print(options.output, result, () => {
    const placed = result.placed.map((vm) => ({
      MICROVM: recordId(vm),
      HOST: vm.host,
      GPUS: vm.gpus.join(' '),
      REASON: '',
    }));
    const unplaced = result.unplaced.map((vm) => ({
      MICROVM: recordId(vm),
      HOST: '-',
      GPUS: '',
      REASON: vm.reasons.join('; '),
    }));
    printTable([...placed, ...unplaced]);
    tell(`${placed.length} would be placed, and ${unplaced.length} would not.`);
  });
}
