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

/** The value that `row` is filed under in each index of its table. */
function indexValues(table: string, row: unknown): [index: string, value: string | undefined][] {
  const byTable: Record<string, Record<string, Indexer> | undefined> = indexes;
  return Object.entries(byTable[table] ?? {}).map(([index, read]) => [index, read(row as never)]);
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
  readonly #tables = new Map<string, Map<string, Entry>>();
  readonly #indexed = new Map<string, Map<string, Entry>>();
  readonly #indexedBytes = new Map<string, number>();
  readonly #sortedIds = new Map<string, SortedIds>();

  get<T extends Table>(table: T, id: string): Entry<Tables[T]> | undefined {
    const entry = this.#tables.get(table)?.get(id);
    return entry && typed<T>([entry])[0];
  }

  all<T extends Table>(table: T): Entry<Tables[T]>[] {
    return typed<T>([...(this.#tables.get(table)?.values() ?? [])]);
  }

  find<T extends Table>(table: T, index: IndexOf<T>, value: string): Entry<Tables[T]>[] {
    return typed<T>([...(this.#indexed.get(`${table}/${index}/${value}`)?.values() ?? [])]);
  }

  /** The entries whose ids start with `prefix` and sort after `after`, in order. */
  *ordered<T extends Table>(table: T, prefix: string, after: string): Generator<Entry<Tables[T]>> {
    const sorted = this.#sortedIds.get(table) ?? new SortedIds(this.#tables.get(table)?.keys() ?? []);
    this.#sortedIds.set(table, sorted);
    const ids = sorted.read();
    let low = positionAfter(ids, prefix + after);
    for (let id = ids[low]; id?.startsWith(prefix); id = ids[++low]) {
      const entry = this.get(table, id);
      if (entry) yield entry;
    }
  }

  /** Stores `entry`, or removes the row if there is none. Returns the entry that was there. */
  set(table: string, id: string, entry: Entry | undefined): Entry | undefined {
    const previous = this.#tables.get(table)?.get(id);
    this.bytes += (entry?.bytes ?? 0) - (previous?.bytes ?? 0);
    if (!previous !== !entry) this.#sortedIds.get(table)?.flip(id);
    file(this.#tables, table, id, entry);
    if (previous) this.#index(table, previous, -1);
    if (entry) this.#index(table, entry, 1);
    return previous;
  }

  /** The size of the rows that `find` would give. */
  bytesOf<T extends Table>(table: T, index: IndexOf<T>, value: string): number {
    return this.#indexedBytes.get(`${table}/${index}/${value}`) ?? 0;
  }

  #index(table: string, entry: Entry, sign: 1 | -1): void {
    for (const [index, value] of indexValues(table, entry.row)) {
      if (value === undefined) continue;
      const group = `${table}/${index}/${value}`;
      file(this.#indexed, group, entry.id, sign > 0 ? entry : undefined);
      if (this.#indexed.has(group))
        this.#indexedBytes.set(group, (this.#indexedBytes.get(group) ?? 0) + sign * entry.bytes);
      else this.#indexedBytes.delete(group);
    }
  }
}

function file(groups: Map<string, Map<string, Entry>>, name: string, id: string, entry: Entry | undefined): void {
  const group = groups.get(name) ?? new Map<string, Entry>();
  if (entry) groups.set(name, group.set(id, entry));
  else if (group.delete(id) && group.size === 0) groups.delete(name);
}
