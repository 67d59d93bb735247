// The leader's part in usage: it counts the gateways' batches, notes what replicas hold, and ages the periods.

import { isDeepStrictEqual } from 'node:util';
import type { Draft } from '../raft-view/draft.js';
import type { GroupCommit } from '../raft-view/group-commit.js';
import { changesTo } from '../raft-view/history.js';
import type { State } from '../raft-view/state.js';
import type { View } from '../raft-view/view.js';
import { messageOf } from '../resources/errors.js';
import type { StoredMicroVm } from '../resources/stored.js';
import type { Held, UsageBatch } from '../resources/stored-usage.js';
import { addByType, type Room, usualRoom } from '../resources/usage-lines.js';
import { startLoop } from '../runtime/waiting.js';
import type { LeaderOptions } from './leader-options.js';
import { isRestoring } from './restore.js';
import { UsageLedger } from './usage-ledger.js';

/** A run sends what earlier ones left before anything of its own, so only the latest can still repeat themselves. */
const MOST_SENDERS = 8;
const AGE_EVERY_MS = 600_000;
const tightRoom: Room = { tags: 0, key: 512, model: 1024 };

interface Store {
  view: View;
  quotaBytes: number;
}

/** Once usage as a whole is large, only those projects lose detail that take more than an equal part. */
function roomOf(uid: string, { view, quotaBytes }: Store): Room {
  const isLarge = view.bytesOf('usage', 'type', 'period') > quotaBytes / 8;
  const parts = isLarge ? Math.max(32, 8 * view.all('projects').length) : 32;
  return view.bytesOf('usage', 'uid', uid) > quotaBytes / parts ? tightRoom : usualRoom;
}

/** The receipt is in the same transaction as the sums, so a repeat changes nothing. */
export function recordUsage(draft: Draft, dc: string, batch: UsageBatch, store: Store, now = Date.now()): void {
  const { sender, serial, sums } = batch;
  const id = `receipts/${dc}`;
  const receipts = draft.get('usage', id)?.row;
  const senders = receipts?.type === 'receipts' ? receipts.senders : [];
  if (senders.some((each) => each.sender === sender && each.serial >= serial)) return;
  const others = senders.filter((each) => each.sender !== sender);
  draft.put('usage', id, { type: 'receipts', senders: [...others, { sender, serial }].slice(-MOST_SENDERS) });
  for (const { project, uid, start, lines } of sums) {
    const ledger = new UsageLedger(draft, { project, uid }, now, roomOf(uid, store));
    ledger.add(start, lines);
    ledger.commit(draft);
  }
}

/** A replica holds its cards from its placement until its host says that its process is gone. */
function heldBy(vm: StoredMicroVm | undefined): Held | undefined {
  const { owner, claim } = vm?.internal ?? {};
  const { gpus = [], gpuType = 'unknown' } = claim?.instance?.launch ?? {};
  if (owner?.kind !== 'Model' || gpus.length === 0) return undefined;
  return { pool: owner.name, replicas: 1, gpus: [[gpuType, gpus.length]] };
}

function heldIn(state: State, project: string): Held[] {
  const pools = new Map<string, Held>();
  for (const { row } of state.find('microvms', 'project', project)) {
    const held = heldBy(row);
    if (!held) continue;
    const { replicas = 0, gpus = [] } = pools.get(held.pool) ?? {};
    pools.set(held.pool, { pool: held.pool, replicas: replicas + 1, gpus: addByType(gpus, held.gpus).sort() });
  }
  return [...pools.values()].sort((a, b) => (a.pool < b.pool ? -1 : 1));
}

/** Writes only if what the project holds has changed. */
function noteHeld(draft: Draft, project: string, uid: string): void {
  const held = draft.get('projects', project)?.row.internal.uid === uid ? heldIn(draft, project) : [];
  const noted = draft.get('usage', `${uid}/holding`)?.row;
  if (isDeepStrictEqual(held, noted?.type === 'holding' ? noted.held : [])) return;
  const ledger = new UsageLedger(draft, { project, uid }, Date.now());
  ledger.hold(held);
  ledger.commit(draft);
}

/** The names of the projects that have usage, by uid. Some may have been deleted. */
export function projectsWithUsage(state: State, type?: 'holding'): Map<string, string> {
  const entries = type ? state.find('usage', 'type', type) : state.all('usage');
  return new Map(entries.flatMap(({ row }) => ('uid' in row ? [[row.uid, row.project]] : [])));
}

export function controlUsage(term: GroupCommit, { view, log }: LeaderOptions): void {
  const { signal } = term;
  const onError = (error: unknown): void => log.warn({ cause: messageOf(error) }, 'cannot keep usage up');

  /** The projects whose replicas have changed since the last pass. Undefined for all. */
  let changed: Set<string> | undefined;
  const note = async (): Promise<void> => {
    if (isRestoring(view)) return;
    // With none, it is the timer that has asked for this pass.
    const only = changed?.size ? changed : undefined;
    changed = new Set();
    const projects = new Map([...projectsWithUsage(view, 'holding')].filter(([, name]) => !only || only.has(name)));
    for (const project of only ?? new Set(view.all('microvms').map(({ row }) => heldBy(row) && row.project))) {
      const row = view.get('projects', project ?? '')?.row;
      if (row) projects.set(row.internal.uid, row.name);
    }
    await Promise.all([...projects].map(([uid, project]) => term.reconcile((draft) => noteHeld(draft, project, uid))));
  };
  const noting = startLoop(note, {
    everyMs: AGE_EVERY_MS,
    signal,
    onError: (error) => {
      changed = undefined;
      onError(error);
    },
  });
  const stopListening = view.changed.listen((commit) => {
    if (!commit || changesTo('restores', commit).length > 0) {
      changed = undefined;
      return noting.wake();
    }
    for (const { before, after } of changesTo('microvms', commit)) {
      if (isDeepStrictEqual(heldBy(before?.row), heldBy(after?.row))) continue;
      changed?.add((after ?? before)?.row.project ?? '');
      noting.wake();
    }
  });
  signal.addEventListener('abort', stopListening);

  const ageAll = async (): Promise<void> => {
    for (const [uid, project] of projectsWithUsage(view))
      await term.reconcile((draft) => {
        if (isRestoring(draft)) return;
        const ledger = new UsageLedger(draft, { project, uid }, Date.now());
        ledger.age();
        ledger.commit(draft);
      });
  };
  startLoop(ageAll, { everyMs: AGE_EVERY_MS, signal, onError });
}
