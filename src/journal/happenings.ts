// What a commit means to a person. Every DC reads the same from it.

import { isDeepStrictEqual } from 'node:util';
import type { Change, Commit } from '../raft-view/history.js';
import { changesTo } from '../raft-view/history.js';
import type { Cause } from '../raft-view/stamp.js';
import { listSome } from '../resources/errors.js';
import type { ClusterEvent } from '../resources/journal.js';
import { kinds, type Plural } from '../resources/kinds.js';
import type { Tables } from '../resources/stored.js';

const LONGEST_MESSAGE = 300;
/** In the others a reason tells of progress, and changes all the time. */
const STUCK = ['Pending', 'Queued', 'Failing', 'Unavailable', 'Unknown'];

/** An event as it is kept. It holds no row, and no value of a spec. */
export interface Happening extends Omit<ClusterEvent, 'id' | 'time' | keyof Cause> {
  revision: number;
  /** Of its change within the commit. */
  index: number;
  at: number;
  cause: Cause | undefined;
}

type Row = Pick<Tables[Plural], 'kind' | 'name' | 'project' | 'labels' | 'generation' | 'spec'> & {
  status: { createdAt: string; phase?: string; reason?: string | undefined; host?: string | undefined; owner?: string };
};

function isRecord(change: Change): change is Change<Row> {
  return Object.hasOwn(kinds, change.table);
}

function changedFields(before: Row, after: Row): string {
  const [from, to] = [new Map(Object.entries(before.spec)), new Map(Object.entries(after.spec))];
  const fields = [...new Set([...from.keys(), ...to.keys()])].filter(
    (field) => !isDeepStrictEqual(from.get(field), to.get(field)),
  );
  return listSome(fields);
}

function condition({ status: { host, reason } }: Row): string | undefined {
  const text = host && reason ? `on ${host}: ${reason}` : host ? `on ${host}` : reason;
  return text?.slice(0, LONGEST_MESSAGE);
}

function meaningOf(before: Row | undefined, after: Row | undefined): Pick<Happening, 'type' | 'message'> | undefined {
  if (!after) return { type: 'Deleted', message: undefined };
  if (!before) return { type: 'Created', message: condition(after) };
  if (before.generation !== after.generation)
    return { type: 'Changed', message: changedFields(before, after) || undefined };
  const [was, is] = [before.status, after.status];
  if (was.phase !== is.phase || was.host !== is.host || (was.reason !== is.reason && STUCK.includes(is.phase ?? '')))
    return { type: 'Status', message: condition(after) };
  return isDeepStrictEqual(before.labels, after.labels) ? undefined : { type: 'Changed', message: 'labels' };
}

export function happeningsOf(commit: Commit, at: number): Happening[] {
  const { revision, changes, stamp } = commit;
  const causes = new Map<string, Cause>();
  for (const { rows, ...cause } of stamp?.causes ?? []) {
    for (const row of rows) causes.set(row, cause);
  }
  const happenings: Happening[] = [];
  for (const [index, change] of changes.entries()) {
    if (!isRecord(change)) continue;
    const row = (change.after ?? change.before)?.row;
    const meaning = row && meaningOf(change.before?.row, change.after?.row);
    if (!meaning) continue;
    const { kind, project, name, status } = row;
    const { type, message } = meaning;
    const [phase, cause] = [change.after?.row.status.phase, causes.get(`${change.table}/${change.id}`)];
    happenings.push({ revision, index, at, type, kind, project, name, owner: status.owner, phase, message, cause });
  }
  // The epoch is written in a commit of its own.
  for (const { after } of changesTo('epoch', commit)) {
    if (!after) continue;
    const leader = { kind: 'Cluster', name: after.row.dc, message: 'is the leader' };
    happenings.push({ revision, index: 0, at, type: 'Status', ...leader, cause: undefined });
  }
  return happenings;
}

export function asEvent(happening: Happening): ClusterEvent {
  const { revision, index, at, type, kind, project, name, owner, phase, message, cause } = happening;
  const time = new Date(at).toISOString();
  return { id: `${revision}.${index}`, time, type, kind, project, name, owner, phase, message, ...cause };
}
