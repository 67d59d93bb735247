// What becomes of a stored call. Pure.

import type { CallRecord, Entry, Queue } from '../jetstream/call-store.js';
import type { State } from '../raft-view/state.js';
import { WeftError } from '../resources/errors.js';
import { isRoutable } from '../resources/stored.js';
import type { StoredPool } from '../resources/stored-pool.js';

/** An entry is written before its record. One that has none after this long never will. */
export const VOID_AFTER_MS = 60_000;
/** How long a call waits for its own DC's replicas before another DC's may take it. */
const STAY_MS = 2000;
/** Another DC's call goes before a replica's own only if it is this much older, so that none starves. */
const OWN_FIRST_MS = 10_000;
const FIRST_BACKOFF_MS = 500;
const MOST_BACKOFF_MS = 5000;

export type Verdict =
  | { is: 'unborn' | 'void' | 'over' | 'resting' | 'due' }
  | { is: 'held'; holder: NonNullable<CallRecord['holder']> }
  | { is: 'doomed'; error: WeftError };

interface Circumstances {
  now: number;
  attempts: number;
  view: State & { readonly revision: number };
}

/** The DC in whose queue a call waits. */
export function queueDc(state: State, pool: string, own: string, isHealthy: (dc: string) => boolean): string {
  const azs = state.get('pools', pool)?.row.current.azs;
  return !azs || azs.includes(own) ? own : (azs.find(isHealthy) ?? azs[0] ?? own);
}

export function allows({ current: { azs } }: StoredPool, az: string): boolean {
  return !azs || azs.includes(az);
}

/** Why no replica will ever take the queue's calls, if that is so. */
export function doomOf(state: State, { pool, version }: Pick<Queue, 'pool' | 'version'>): WeftError | undefined {
  const current = state.get('pools', pool)?.row.current;
  if (!current) return new WeftError('cancelled', 'the function was deleted before the call could run');
  if (current.protocol === 'grpc')
    return new WeftError('cancelled', "the function's protocol became grpc before the call could run");
  if (version === undefined || version === current.version) return undefined;
  const serves = state
    .find('microvms', 'pool', pool)
    .some(({ row: { internal } }) => internal.goal === 'run' && internal.replica?.serving.version === version);
  return serves ? undefined : new WeftError('version_gone', `version ${version} no longer serves`);
}

export function judge(entry: Entry, record: CallRecord | undefined, { now, attempts, view }: Circumstances): Verdict {
  if (record?.entry.seq !== entry.seq) return { is: now - entry.storedAt > VOID_AFTER_MS ? 'void' : 'unborn' };
  if (record.ended) return { is: 'over' };
  if (record.holder) return { is: 'held', holder: record.holder };
  const last = record.retry ? `; the last attempt: ${record.retry.cause}` : '';
  const error =
    (record.attempts >= attempts && new WeftError('given_up', `given up after ${record.attempts} attempts${last}`)) ||
    (view.revision >= entry.revision && doomOf(view, entry.queue)) ||
    (now > entry.startBy && new WeftError('no_replica', `no replica took the call within serving.queueTime${last}`));
  if (error) return { is: 'doomed', error };
  return { is: now < (record.retry?.at ?? 0) ? 'resting' : 'due' };
}

/** The record without its holder. With no `cause`, the attempt does not count. */
export function released(record: CallRecord, cause: string | undefined, now: number): CallRecord {
  if (cause === undefined) return { ...record, holder: undefined, attempts: record.attempts - 1 };
  // Without a rest, a replica that has just died would use up every attempt before its host notices.
  const at = now + Math.min(MOST_BACKOFF_MS, FIRST_BACKOFF_MS * 2 ** (record.attempts - 1));
  return { ...record, holder: undefined, retry: { cause, at } };
}

export function isCollectable({ ended }: CallRecord, now: number): boolean {
  return !ended || (now < ended.until && (ended.result ?? ended.problem) !== undefined);
}

export function hasReadyReplica(state: State, { pool, dc, version }: Queue): boolean {
  return state
    .find('microvms', 'pool', pool)
    .some(
      ({ row }) =>
        isRoutable(row) && row.status.az === dc && (!version || row.internal.replica?.serving.version === version),
    );
}

/** The lowest goes first. Undefined if a replica in `az` must leave the call alone. `attended`: its own DC can run it. */
export function turnOf({ queue, storedAt }: Entry, az: string, attended: boolean, now: number): number | undefined {
  if (queue.dc === az) return storedAt;
  return attended && now - storedAt < STAY_MS ? undefined : storedAt + OWN_FIRST_MS;
}
