import type { Collection } from '../../client/collection.js';
import { type ErrorCode, WeftError } from '../../resources/errors.js';
import type { Kind, RecordOf } from '../../resources/kind.js';
import { parseDuration } from '../../resources/quantity.js';
import { printRecord } from '../output.js';
import { progressLines } from '../terminal.js';
import type { WaitOptions } from './records.js';

export interface Rollout {
  state: 'waiting' | 'done' | 'failed';
  text: string;
}

export interface RolloutRules<K extends Kind> {
  kind: K;
  failure: ErrorCode;
  judge(written: RecordOf<K>, now: RecordOf<K>): Rollout;
}

async function awaitRollout<K extends Kind>(
  { kind: { noun }, failure, judge }: RolloutRules<K>,
  collection: Collection<K>,
  written: RecordOf<K>,
  timeout: string,
): Promise<RecordOf<K>> {
  const { name } = written;
  const signal = AbortSignal.timeout(parseDuration(timeout));
  const progress = progressLines();
  for await (const now of collection.follow(name, { signal })) {
    const { state, text } = judge(written, now);
    if (state === 'failed') throw new WeftError(failure, text);
    progress(text);
    if (state === 'done') return now;
  }
  if (!signal.aborted) throw new WeftError('not_found', `the ${noun} ${name} was deleted meanwhile`);
  throw new WeftError(
    'unavailable',
    `${name} is not rolled out after ${timeout}, and the rollout goes on: see "weft ${noun} get ${name}"`,
  );
}

/** Prints the record: as it was written, or with --wait as it is once it is rolled out. */
export async function reportRollout<K extends Kind>(
  rules: RolloutRules<K>,
  collection: Collection<K>,
  written: RecordOf<K>,
  { output, wait, timeout }: WaitOptions,
): Promise<void> {
  printRecord(output, rules.kind, wait ? await awaitRollout(rules, collection, written, timeout) : written);
}
