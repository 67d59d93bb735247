import type { Functions } from '../../client/functions.js';
import { type FunctionRecord, functionKind } from '../../resources/function.js';
import { type Globals, openContext } from '../context.js';
import { print, printTable } from '../output.js';
import { tell } from '../terminal.js';
import { type ChartOptions, chartOf, tellNotices } from './charts.js';
import { type SpecOptions, specToDeploy } from './function-spec.js';
import type { WaitOptions } from './records.js';
import { type Rollout, type RolloutRules, reportRollout } from './rollout.js';
import { writeSpec } from './spec-edits.js';
import { printReplicaLogs } from './tenant-output.js';

async function openFunctions(options: Globals): Promise<Functions> {
  const { client, project } = await openContext(options);
  return client.functions(project);
}

/** How far the spec of `written` has come in `now`, a later state of the same function. */
export function rolloutOf(written: FunctionRecord, { name, spec, status, generation }: FunctionRecord): Rollout {
  const [version] = status.versions;
  const failed = (text: string): Rollout => ({ state: 'failed', text });
  if (status.id !== written.status.id || generation !== written.generation)
    return failed(`${name} was changed again meanwhile: see "weft function versions ${name}"`);
  const title = `version ${version?.number ?? generation} of ${name}`;
  const why = status.reason ? `: ${status.reason}` : '';
  if (status.observedGeneration < generation) return { state: 'waiting', text: `Waiting for ${title}` };
  if (version?.state === 'Failed' || (version?.state === 'Serving' && status.phase === 'Failing')) {
    const serving = status.versions.find((other) => other !== version && other.state === 'Serving');
    return failed(
      `${name} is not rolled out${why}${serving ? `\n  version ${serving.number} still takes the calls` : ''}`,
    );
  }
  if (version?.state === 'Serving' && status.ready >= spec.scale.min && status.phase !== 'Starting')
    return {
      state: 'done',
      text: `Calls go to ${title}${status.ready > 0 ? '' : '; no replica starts before the first one'}`,
    };
  return { state: 'waiting', text: `Waiting for ${title}${why}` };
}

const rollouts: RolloutRules<typeof functionKind> = {
  kind: functionKind,
  failure: 'function_failed',
  judge: rolloutOf,
};

export async function deploy(
  options: SpecOptions & ChartOptions & WaitOptions & { label?: Record<string, string> },
  name: string,
  command: string[],
): Promise<void> {
  const functions = await openFunctions(options);
  const chart = await chartOf(options);
  const written = await writeSpec(functions, name, options.label, (old) =>
    specToDeploy(old?.spec, options, command, chart),
  );
  tellNotices(written.status.chart);
  await reportRollout(rollouts, functions, written, options);
  const url = await functions.url(name);
  tell(
    written.spec.protocol === 'grpc'
      ? `Call it at ${new URL(url).host}, with the metadata function-id: ${written.status.id}`
      : `Call it at ${url}`,
  );
}

export async function rollback(options: WaitOptions & { to?: number }, name: string): Promise<void> {
  const functions = await openFunctions(options);
  await reportRollout(rollouts, functions, await functions.rollback(name, { to: options.to }), options);
}

export async function versions(options: Globals, name: string): Promise<void> {
  const { versions: items } = (await (await openFunctions(options)).get(name)).status;
  print(options.output, { items }, () =>
    printTable(
      items.map(({ number, state, image, createdAt, id }) => ({
        VERSION: number,
        STATE: state,
        IMAGE: image,
        CREATED: createdAt,
        ID: id,
      })),
    ),
  );
}

export async function logs(
  options: Globals & { follow?: boolean; tail?: number; replica?: string },
  name: string,
): Promise<void> {
  const { follow, tail, replica } = options;
  const functions = await openFunctions(options);
  await printReplicaLogs(await functions.get(name), functions.logs(name, { follow, tail, replica }));
}
