import type { Functions } from '../../client/functions.js';
import { codeOf, WeftError } from '../../resources/errors.js';
import { type FunctionRecord, functionKind } from '../../resources/function.js';
import { parseDuration } from '../../resources/quantity.js';
import { type Globals, openContext } from '../context.js';
import { print, printRecord, printTable } from '../output.js';
import { progressLines, tell } from '../terminal.js';
import { type SpecOptions, specToDeploy } from './function-spec.js';
import type { WaitOptions } from './records.js';
import { printBytes } from './tenant-output.js';

const MOST_ATTEMPTS = 20;

async function openFunctions(options: Globals): Promise<Functions> {
  const { client, project } = await openContext(options);
  return client.functions(project);
}

export interface Rollout {
  state: 'waiting' | 'done' | 'failed';
  text: string;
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

async function awaitRollout(functions: Functions, written: FunctionRecord, timeout: string): Promise<FunctionRecord> {
  const { name } = written;
  const signal = AbortSignal.timeout(parseDuration(timeout));
  const progress = progressLines();
  for await (const now of functions.follow(name, { signal })) {
    const { state, text } = rolloutOf(written, now);
    if (state === 'failed') throw new WeftError('function_failed', text);
    progress(text);
    if (state === 'done') return now;
  }
  if (!signal.aborted) throw new WeftError('not_found', `the function ${name} was deleted meanwhile`);
  throw new WeftError(
    'unavailable',
    `${name} is not rolled out after ${timeout}, and the rollout goes on: see "weft function get ${name}"`,
  );
}

async function report(functions: Functions, written: FunctionRecord, options: WaitOptions): Promise<void> {
  printRecord(
    options.output,
    functionKind,
    options.wait ? await awaitRollout(functions, written, options.timeout) : written,
  );
}

export async function deploy(
  options: SpecOptions & WaitOptions & { label?: Record<string, string> },
  name: string,
  command: string[],
): Promise<void> {
  const functions = await openFunctions(options);
  let written: FunctionRecord | undefined;
  for (let attempt = 1; !written; attempt++) {
    const old = await functions
      .read(name)
      .catch((error) => (codeOf(error) === 'not_found' ? undefined : Promise.reject(error)));
    const body = {
      spec: specToDeploy(old?.record.spec, options, command),
      labels: { ...old?.record.labels, ...options.label },
    };
    written = await functions
      .put(name, body, old ? { ifMatch: old.etag } : { createOnly: true })
      .catch((error) =>
        codeOf(error) === 'precondition_failed' && attempt < MOST_ATTEMPTS ? undefined : Promise.reject(error),
      );
  }
  await report(functions, written, options);
  const url = await functions.url(name);
  tell(
    written.spec.protocol === 'grpc'
      ? `Call it at ${new URL(url).host}, with the metadata function-id: ${written.status.id}`
      : `Call it at ${url}`,
  );
}

export async function rollback(options: WaitOptions & { to?: number }, name: string): Promise<void> {
  const functions = await openFunctions(options);
  await report(functions, await functions.rollback(name, { to: options.to }), options);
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
  await printBytes((await openFunctions(options)).logs(name, { follow, tail, replica }));
}
