import { isDeepStrictEqual } from 'node:util';
import type { IndexOf, Table, Tables } from '../resources/stored.js';
import { type Entry, Rows, type State, typed } from './state.js';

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
  #indexed: Rows | undefined;

  constructor(private readonly base: State) {}

  /** What is under all the drafts of `state`, and their topmost write to each row. */
  static flatten(state: State): { root: State; pending: Map<string, Write> } {
    const pending = new Map<string, Write>();
    let root = state;
    for (; root instanceof Draft; root = root.base)
      for (const [key, write] of root.writes) if (!pending.has(key)) pending.set(key, write);
    return { root, pending };
  }

  get<T extends Table>(table: T, id: string): Entry<Tables[T]> | undefined {
    const write = this.writes.size > 0 ? this.writes.get(`${table}/${id}`) : undefined;
    if (!write) return this.base.get(table, id);
    return write.entry && typed<T>([write.entry])[0];
  }

  /** The size of the rows that it writes. */
  get bytes(): number {
    return this.#own.bytes;
  }

  all<T extends Table>(table: T): Entry<Tables[T]>[] {
    const below = this.base.all(table);
    return this.writes.size === 0 ? below : this.#overlay(table, below, this.#own.all(table));
  }

  find<T extends Table>(table: T, index: IndexOf<T>, value: string): Entry<Tables[T]>[] {
    const below = this.base.find(table, index, value);
    return this.writes.size === 0 ? below : this.#overlay(table, below, this.#own.find(table, index, value));
  }

  /** Writing what is already there writes nothing. */
  put<T extends Table>(table: T, id: string, row: Tables[T]): void {
    const json = JSON.stringify(row);
    const entry: Entry = { id, row: JSON.parse(json), revision: UNCOMMITTED, bytes: Buffer.byteLength(json) };
    const old = this.base.get(table, id);
    // The order of its members does not change the size of a row.
    const same = old?.bytes === entry.bytes && isDeepStrictEqual(entry.row, old.row);
    this.#note({ table, id, entry, json }, same);
  }

  delete(table: Table, id: string): void {
    this.#note({ table, id }, !this.base.get(table, id));
  }

  /** Takes over the changes of a draft that was made on top of this one. */
  absorb(child: Draft): void {
    for (const write of child.writes.values()) this.#note(write, false);
  }

  /** Made when first needed: most drafts are never searched after a write. */
  get #own(): Rows {
    if (!this.#indexed) {
      this.#indexed = new Rows();
      for (const { table, id, entry } of this.writes.values()) this.#indexed.set(table, id, entry);
    }
    return this.#indexed;
  }

  #note(write: Write, changesNothing: boolean): void {
    const { table, id, entry } = write;
    this.#indexed?.set(table, id, changesNothing ? undefined : entry);
    if (changesNothing) this.writes.delete(`${table}/${id}`);
    else this.writes.set(`${table}/${id}`, write);
  }

  #overlay<Row>(table: Table, below: Entry<Row>[], own: Entry<Row>[]): Entry<Row>[] {
    if (below.length === 0) return own;
    const replaced = new Set<string>();
    for (const write of this.writes.values())
      if (write.table === table && this.base.get(table, write.id)) replaced.add(write.id);
    const kept = replaced.size === 0 ? below : below.filter(({ id }) => !replaced.has(id));
    return own.length === 0 ? kept : kept.concat(own);
  }
}
