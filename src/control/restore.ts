// A restore, as the leader sees it: whether it may begin, and its steps. Each step is safe to repeat.

import { roomFor } from '../jetstream/room.js';
import type { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import type { View } from '../raft-view/view.js';
import { allTables, type BackupHeader, type BackupRow, type RestoreState } from '../resources/backup.js';
import type { AgentConfig } from '../resources/config.js';
import { listSome, WeftError } from '../resources/errors.js';
import { parseSize, roundSize } from '../resources/quantity.js';
import { isOwnRecord, type StoredHost, type StoredRestore } from '../resources/stored.js';
import type { Keyring } from '../runtime/secrets.js';
import { intentOf } from './adoption.js';
import type { RestoreStep } from './commands.js';
import { advance, withInternal } from './lifecycle.js';
import { latestRestore, RESTORE_ID } from './settling.js';

const MOST_CLEARED = 500;

interface Target {
  view: View;
  config: AgentConfig;
  keyring: Keyring;
}

/** While this holds the rows are not whole, so nothing may act on them. */
export function isRestoring(state: State): boolean {
  const stage = latestRestore(state)?.stage;
  return stage === 'clearing' || stage === 'loading';
}

export const RESTORING = 'a restore is under way; if it was interrupted, repeat "weft cluster restore" to finish it';

export function refuseWhileRestoring(state: State): void {
  if (isRestoring(state)) throw new WeftError('unavailable', RESTORING);
}

/** A desired state with a lower revision was not made from this cluster's present records. */
export function originOf(view: View): number {
  return latestRestore(view)?.origin ?? view.foundedAt;
}

function ownRecords(state: State): string[] {
  return allTables.flatMap((table) =>
    state.all(table).flatMap(({ id, row }) => (isOwnRecord(table, id, row) ? [`${table}/${id}`] : [])),
  );
}

/** Throws unless this backup may be restored here, or has been. */
export function checkRestore(state: State, header: BackupHeader, { view, config, keyring }: Target): RestoreState {
  const lacking = header.keyIds.filter((id) => !Object.hasOwn(keyring.keys, id));
  if (lacking.length > 0)
    throw new WeftError(
      'conflict',
      `the backup is another cluster's: it needs the key ${listSome(lacking)}, which these appliances lack. Make them from the folder with that cluster's cluster-keys.json`,
    );
  const restore = latestRestore(state);
  if (restore?.backup === header.id) return isRestoring(state) ? 'begun' : 'done';
  const reset = 'A restore needs new appliances: see "weft appliance reset"';
  if (restore)
    throw new WeftError(
      'conflict',
      `this cluster ${isRestoring(state) ? 'is being' : 'was'} restored from another backup, ${restore.backup}. ${reset}`,
    );
  const records = ownRecords(state);
  if (records.length > 0)
    throw new WeftError('conflict', `this cluster is not empty: it has ${listSome(records)}. ${reset}`);
  if (view.revision <= header.revision)
    throw new WeftError(
      'conflict',
      `this cluster's revision, ${view.revision}, is not above the backup's, ${header.revision}, so fencing tokens would go back. It comes from the clock, which said ${new Date(view.foundedAt / 1000).toISOString()} when the cluster formed: set the clock right, and reset the appliances`,
    );
  const needs = [
    ['records', header.rowBytes, 'etcd.quota', config.etcd.quota, parseSize(config.etcd.quota)],
    ['images', header.blobBytes, 'nats.storage', config.nats.storage, roomFor('blob', parseSize(config.nats.storage))],
  ] as const;
  for (const [what, bytes, setting, limit, room] of needs)
    if (bytes > room)
      throw new WeftError(
        'store_full',
        `the backup has ${roundSize(bytes)} of ${what}, and ${setting} is ${limit}: raise it on every appliance`,
      );
  return 'new';
}

function unheard(host: StoredHost): StoredHost {
  return host.status.phase === 'Ready' ? { ...host, status: { ...host.status, phase: 'Unknown' } } : host;
}

/** Forgets what hosts have told the empty cluster, which they will tell again. Returns whether that is all done. */
function clear(draft: Draft): boolean {
  const steps = [
    ...(['remnants', 'removedHosts'] as const).flatMap((table) =>
      draft.all(table).map(
        ({ id }) =>
          () =>
            draft.delete(table, id),
      ),
    ),
    ...draft
      .all('hosts')
      .filter(({ row }) => row.status.phase === 'Ready')
      .map(
        ({ id, row }) =>
          () =>
            draft.put('hosts', id, unheard(row)),
      ),
  ];
  for (const step of steps.slice(0, MOST_CLEARED)) step();
  return steps.length <= MOST_CLEARED;
}

function load(draft: Draft, { table, id, row }: BackupRow): void {
  if (table === 'hosts') draft.put(table, id, unheard(row));
  else if (table !== 'microvms') draft.put(table, id, row);
  // The leader writes an appliance's record anew from what its host reports.
  else if (!row.internal.appliance) {
    const { claim } = row.internal;
    const vm = claim?.instance ? advance(draft, row) : row;
    draft.put(table, id, withInternal(vm, { restoredIntent: claim && intentOf(vm) }));
  }
  if (table === 'removedHosts') draft.delete('hosts', id);
}

/** Takes one step, and returns the stage after it. A step whose stage is over changes nothing. */
export function restoreStep(draft: Draft, step: RestoreStep, target: Target): StoredRestore['stage'] {
  const backup = step.step === 'begin' ? step.header.id : step.backup;
  const enter = (stage: StoredRestore['stage'], origin?: number): StoredRestore['stage'] => {
    draft.put('restores', RESTORE_ID, { backup, stage, origin });
    return stage;
  };
  const restore = latestRestore(draft);
  if (step.step === 'begin') {
    checkRestore(draft, step.header, target);
    return restore && restore.stage !== 'clearing' ? restore.stage : enter(clear(draft) ? 'loading' : 'clearing');
  }
  if (restore?.backup !== backup || restore.stage === 'clearing')
    throw new WeftError('conflict', `the restore of backup ${backup} has not begun`);
  if (restore.stage !== 'loading') return restore.stage;
  if (step.step === 'end') return enter('settling', target.view.revision);
  for (const row of step.rows) load(draft, row);
  return restore.stage;
}
