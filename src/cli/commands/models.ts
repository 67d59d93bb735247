import { invalidField, WeftError } from '../../resources/errors.js';
import { type Model, modelDefaults, modelKind } from '../../resources/model.js';
import { MiB, parseDuration } from '../../resources/quantity.js';
import { type Globals, openContext } from '../context.js';
import { print } from '../output.js';
import { progressLines, tell } from '../terminal.js';
import { type ModelOptions, modelToDeploy } from './model-spec.js';
import type { WaitOptions } from './records.js';
import { withCaRead } from './remote-access.js';
import { type Rollout, type RolloutRules, reportRollout } from './rollout.js';
import { writeSpec } from './spec-edits.js';
import { printBytes, printReplicaLogs } from './tenant-output.js';

const MOST_TEXT_LENGTH = 32 * MiB;

/** How far the spec of `written` has come in `now`, a later state of the same model. */
export function modelRolloutOf(written: Model, { name, spec, status, generation }: Model): Rollout {
  if (status.createdAt !== written.status.createdAt || generation !== written.generation)
    return { state: 'failed', text: `${name} was changed again meanwhile: see "weft model get ${name}"` };
  if (status.observedGeneration < generation) return { state: 'waiting', text: `Waiting for ${name}` };
  const why = status.reason ? `: ${status.reason}` : '';
  if (status.rollout === 'Failed' || (status.phase === 'Failing' && !status.rollout))
    return { state: 'failed', text: `${name} does not come up${why}\n  see: weft model logs ${name}` };
  const hasEnough = !status.rollout && status.ready >= (spec.scale?.min ?? modelDefaults.min);
  if (status.phase === 'Ready' && hasEnough) return { state: 'done', text: `${name} is ready` };
  if (status.phase === 'Idle' && hasEnough) return { state: 'done', text: `${name} starts at the first call` };
  return { state: 'waiting', text: `Waiting for ${name}${why}` };
}

const rollouts: RolloutRules<typeof modelKind> = { kind: modelKind, failure: 'model_failed', judge: modelRolloutOf };

export async function deploy(
  given: ModelOptions & WaitOptions & { label?: Record<string, string> },
  name: string,
  args: string[],
): Promise<void> {
  const options = await withCaRead(given);
  const { client, project } = await openContext(options);
  const models = client.models(project);
  const id = `${project}/${name}`;
  const written = await writeSpec(models, name, options.label, (old) => modelToDeploy(id, old?.spec, options, args));
  await reportRollout(rollouts, models, written, options);
  tell(`Give an OpenAI client the base URL ${await models.url()} and the model ${id}`);
}

export async function logs(
  options: Globals & { follow?: boolean; tail?: number; replica?: string },
  name: string,
): Promise<void> {
  const { follow, tail, replica } = options;
  const { client, project } = await openContext(options);
  const models = client.models(project);
  await printReplicaLogs(await models.get(name), models.logs(name, { follow, tail, replica }));
}

async function wholeText(pieces: AsyncIterable<string>, field: string): Promise<string> {
  let text = '';
  for await (const piece of pieces) {
    text += piece;
    if (text.length > MOST_TEXT_LENGTH) throw invalidField(field, 'is larger than 32Mi');
  }
  return text;
}

async function* withLastLineEnded(pieces: AsyncIterable<string>): AsyncGenerator<Uint8Array> {
  let last = '\n';
  try {
    for await (last of pieces) yield Buffer.from(last);
  } finally {
    if (!last.endsWith('\n')) yield Buffer.from('\n');
  }
}

/** A gateway holds a call in silence while the model starts, so the record has to say what it waits for. */
async function reportStart(states: AsyncIterable<Model>, progress: (step: string) => void): Promise<void> {
  for await (const { status } of states)
    if (status.reason && (status.phase === 'Starting' || status.phase === 'Failing'))
      progress(`${status.phase}: ${status.reason}`);
}

export async function chat(
  options: Globals & { system?: string; maxTokens?: number; timeout: string },
  name: string,
  question: string,
): Promise<void> {
  const { system, maxTokens, timeout } = options;
  const { client, project } = await openContext(options);
  const prompt = question === '-' ? await wholeText(process.stdin.setEncoding('utf8'), 'prompt') : question;
  if (prompt.trim() === '') throw invalidField('prompt', 'must not be empty');
  const [, owner = project, own = name] = /^([^/]+)\/([^/]+)$/.exec(name) ?? [];
  const models = client.models(owner);
  const stop = new AbortController();
  const timer = setTimeout(() => stop.abort(), parseDuration(timeout));
  const progress = progressLines();
  const begun = new AbortController();
  begun.signal.addEventListener('abort', () => clearTimeout(timer));
  // An invoker's key cannot read the record, and an alias does not name it.
  const states = models.follow(own, { signal: begun.signal });
  reportStart(states, (step) => begun.signal.aborted || progress(step)).catch(() => {});
  let finishReason: string | undefined;
  let isEmpty = true;
  async function* answer(): AsyncGenerator<string> {
    for await (const text of models.chat(own, prompt, {
      ...{ system, maxTokens, signal: stop.signal },
      onWait: (reason) => progress(`Waiting: ${reason}`),
      onThinking: () => {
        begun.abort();
        if (isEmpty) progress('Thinking');
      },
      onFinish: (reason) => (finishReason = reason),
    })) {
      begun.abort();
      isEmpty = false;
      yield text;
    }
  }
  try {
    if (options.output === 'table') await printBytes(withLastLineEnded(answer()));
    else print(options.output, { text: await wholeText(answer(), 'answer'), finishReason }, () => {});
  } catch (error) {
    if (!stop.signal.aborted) throw error;
    throw new WeftError(
      'unavailable',
      `${name} has not answered after ${timeout}: see "weft model get ${own} --project ${owner}"`,
    );
  } finally {
    begun.abort();
    await client.close();
  }
  if (finishReason !== 'length') return;
  const limit = maxTokens === undefined ? "the engine's limit of tokens" : `--max-tokens ${maxTokens}`;
  if (isEmpty) throw new WeftError('model_failed', `${name} reached ${limit} before its answer began: raise it`);
  tell(`The answer was cut short at ${limit}.`);
}
