import { isDeepStrictEqual } from 'node:util';
import type { IndexOf, Table, Tables } from '../resources/stored.js';
import { type Entry, indexValues, type State, typed } from './state.js';

/** The revision of a row whose batch has not been committed yet. */
export const UNCOMMITTED = -1;

export interface Write {
  table: Table;
  id: string;
  /** Both absent for a delete. */
  entry?: Entry;
  json?: string;
}

/** Changes on top of a state, which reads through them. */
export class Draft implements State {
  /** By `table/id`. */
  readonly writes = new Map<string, Write>();

  constructor(private readonly base: State) {}

  get<T extends Table>(table: T, id: string): Entry<Tables[T]> | undefined {
    const write = this.writes.get(`${table}/${id}`);
    if (!write) return this.base.get(table, id);
    return write.entry && typed<T>([write.entry])[0];
  }

  all<T extends Table>(table: T): Entry<Tables[T]>[] {
    return this.#overlay(table, this.base.all(table), () => true);
  }

  find<T extends Table>(table: T, index: IndexOf<T>, value: string): Entry<Tables[T]>[] {
    const matches = (row: unknown): boolean =>
      indexValues(table, row).some(([name, filed]) => name === index && filed === value);
    return this.#overlay(table, this.base.find(table, index, value), matches);
  }

  /** Writing what is already there writes nothing. */
  put<T extends Table>(table: T, id: string, row: Tables[T]): void {
    const json = JSON.stringify(row);
    const entry: Entry = { id, row: JSON.parse(json), revision: UNCOMMITTED, bytes: Buffer.byteLength(json) };
    if (isDeepStrictEqual(entry.row, this.base.get(table, id)?.row)) this.writes.delete(`${table}/${id}`);
    else this.writes.set(`${table}/${id}`, { table, id, entry, json });
  }

  delete(table: Table, id: string): void {
    if (this.base.get(table, id)) this.writes.set(`${table}/${id}`, { table, id });
    else this.writes.delete(`${table}/${id}`);
  }

  /** Takes over the changes of a draft that was made on top of this one. */
  absorb(child: Draft): void {
    for (const [key, write] of child.writes) this.writes.set(key, write);
  }

  #overlay<T extends Table>(
    table: T,
    entries: Entry<Tables[T]>[],
    matches: (row: unknown) => boolean,
  ): Entry<Tables[T]>[] {
    const own = [...this.writes.values()].filter((write) => write.table === table);
    if (own.length === 0) return entries;
    const replaced = new Set(own.map(({ id }) => id));
    const added = own.flatMap(({ entry }) => (entry && matches(entry.row) ? [entry] : []));
    return [...entries.filter(({ id }) => !replaced.has(id)), ...typed<T>(added)];
  }
}
