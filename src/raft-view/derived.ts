// Figures that are worked out from many rows, and kept up instead of being worked out again.

import type { Table, Tables } from '../resources/stored.js';
import { Draft, type Write } from './draft.js';
import type { Change } from './history.js';
import { type Entry, type State, typed } from './state.js';
import { View } from './view.js';

/** Starts out knowing nothing, reads what it needs from the state that it is asked about, and hears of each change. */
export interface Follower {
  follow(change: Change): void;
}

/** The rows before and after, if `change` is to that table. */
export function rowsOf<T extends Table>(
  table: T,
  change: Change,
): [before: Tables[T] | undefined, after: Tables[T] | undefined] | undefined {
  if (change.table !== table) return undefined;
  const rowOf = (entry: Entry | undefined): Tables[T] | undefined => entry && typed<T>([entry])[0]?.row;
  return [rowOf(change.before), rowOf(change.after)];
}

interface Position<F> {
  follower: F;
  revision: number;
  /** The writes that it has heard of in place of the view's rows. */
  pending: Map<string, Write>;
}

/** False if the view no longer has every commit that the follower has missed. */
function catchUp(position: Position<Follower>, view: View): boolean {
  const { follower, pending } = position;
  while (position.revision < view.revision) {
    const commit = view.history.at(++position.revision);
    if (!commit) return false;
    for (const change of commit.changes) if (!pending.has(`${change.table}/${change.id}`)) follower.follow(change);
  }
  return true;
}

function replacePending(position: Position<Follower>, view: View, pending: Map<string, Write>): void {
  const tell = ({ table, id }: Write, before: Entry | undefined, after: Entry | undefined): void => {
    if (before?.row !== after?.row) position.follower.follow({ table, id, before, after });
  };
  for (const [key, old] of position.pending) if (!pending.has(key)) tell(old, old.entry, view.get(old.table, old.id));
  for (const [key, write] of pending) {
    const old = position.pending.get(key);
    if (old !== write) tell(write, old ? old.entry : view.get(write.table, write.id), write.entry);
  }
  position.pending = pending;
}

/**
 * Gives a follower that is in step with a state, until the next call. Each view has one, which is told how that state
 * differs from the one before. So a draft that is refused, or never committed, is undone like any other difference.
 */
export function derived<F extends Follower>(create: () => F): (state: State) => F {
  const positions = new WeakMap<View, Position<F>>();
  return (state) => {
    const { root, pending } = Draft.flatten(state);
    if (!(root instanceof View)) return create();
    let position = positions.get(root);
    // If it throws halfway, it must not be used again.
    positions.delete(root);
    if (position && catchUp(position, root)) replacePending(position, root, pending);
    else position = { follower: create(), revision: root.revision, pending };
    positions.set(root, position);
    return position.follower;
  };
}
