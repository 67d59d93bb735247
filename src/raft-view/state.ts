import { type IndexOf, indexes, type Table, type Tables } from '../resources/stored.js';
import { positionAfter, SortedIds } from './sorted-ids.js';

export interface Entry<Row = unknown> {
  id: string;
  /** Shared by all readers: never change it. */
  row: Row;
  /** The public revision of its last change. */
  revision: number;
  /** The size of its JSON. */
  bytes: number;
}

/** The cluster's state at one moment. */
export interface State {
  get<T extends Table>(table: T, id: string): Entry<Tables[T]> | undefined;
  /** In no particular order. */
  all<T extends Table>(table: T): Entry<Tables[T]>[];
  find<T extends Table>(table: T, index: IndexOf<T>, value: string): Entry<Tables[T]>[];
}

type Indexer = (row: never) => string | undefined;

/** The rows that an index files under one value. */
interface Group {
  entries: Map<string, Entry>;
  bytes: number;
}

class Index {
  readonly groups = new Map<string, Group>();

  constructor(private readonly read: Indexer) {}

  replace(id: string, before: Entry | undefined, after: Entry | undefined): void {
    const from = before && this.read(before.row as never);
    const to = after && this.read(after.row as never);
    const left = from === undefined ? undefined : this.groups.get(from);
    if (before && left && from !== undefined) {
      left.bytes -= before.bytes;
      left.entries.delete(id);
      if (left.entries.size === 0 && to !== from) this.groups.delete(from);
    }
    if (!after || to === undefined) return;
    const group = this.groups.get(to) ?? { entries: new Map(), bytes: 0 };
    if (group.entries.size === 0) this.groups.set(to, group);
    group.entries.set(id, after);
    group.bytes += after.bytes;
  }
}

interface TableRows {
  entries: Map<string, Entry>;
  indexes: Map<string, Index>;
  /** Made when it is first listed. */
  sorted?: SortedIds;
}

function emptyTable(table: string): TableRows {
  const byTable: Record<string, Record<string, Indexer> | undefined> = indexes;
  const named = Object.entries(byTable[table] ?? {});
  return { entries: new Map(), indexes: new Map(named.map(([name, read]) => [name, new Index(read)])) };
}

/**
 * Gives rows the type of their table. They are not parsed: only the leader writes them, after validation, and a parse
 * would drop the fields that a newer release has added.
 */
export function typed<T extends Table>(entries: Entry[]): Entry<Tables[T]>[] {
  return entries as Entry<Tables[T]>[];
}

/** Rows in memory, with their indexes. */
export class Rows implements State {
  /** The size of all rows. */
  bytes = 0;
  readonly #tables = new Map<string, TableRows>();

  get<T extends Table>(table: T, id: string): Entry<Tables[T]> | undefined {
    const entry = this.#tables.get(table)?.entries.get(id);
    return entry && typed<T>([entry])[0];
  }

  all<T extends Table>(table: T): Entry<Tables[T]>[] {
    return typed<T>([...(this.#tables.get(table)?.entries.values() ?? [])]);
  }

  find<T extends Table>(table: T, index: IndexOf<T>, value: string): Entry<Tables[T]>[] {
    return typed<T>([...(this.#groupsOf(table, index)?.get(value)?.entries.values() ?? [])]);
  }

  /** The entries whose ids start with `prefix` and sort after `after`, in order. */
  *ordered<T extends Table>(table: T, prefix: string, after: string): Generator<Entry<Tables[T]>> {
    const rows = this.#tables.get(table);
    if (!rows) return;
    rows.sorted ??= new SortedIds(rows.entries.keys());
    const ids = rows.sorted.read();
    let low = positionAfter(ids, prefix + after);
    for (let id = ids[low]; id?.startsWith(prefix); id = ids[++low]) {
      const entry = this.get(table, id);
      if (entry) yield entry;
    }
  }

  /** Stores `entry`, or removes the row if there is none. Returns the entry that was there. */
  set(table: string, id: string, entry: Entry | undefined): Entry | undefined {
    let rows = this.#tables.get(table);
    if (!rows) {
      rows = emptyTable(table);
      this.#tables.set(table, rows);
    }
    const previous = rows.entries.get(id);
    this.bytes += (entry?.bytes ?? 0) - (previous?.bytes ?? 0);
    if (!previous !== !entry) rows.sorted?.flip(id);
    if (entry) rows.entries.set(id, entry);
    else rows.entries.delete(id);
    for (const index of rows.indexes.values()) index.replace(id, previous, entry);
    return previous;
  }

  /** The size of the rows that `find` would give. */
  bytesOf<T extends Table>(table: T, index: IndexOf<T>, value: string): number {
    return this.#groupsOf(table, index)?.get(value)?.bytes ?? 0;
  }

  /** How many rows an index files under each value. */
  counts<T extends Table>(table: T, index: IndexOf<T>): [value: string, count: number][] {
    return [...(this.#groupsOf(table, index) ?? [])].map(([value, { entries }]) => [value, entries.size]);
  }

  #groupsOf(table: string, index: string): Map<string, Group> | undefined {
    return this.#tables.get(table)?.indexes.get(index)?.groups;
  }
}
