import { MiB } from '../resources/quantity.js';
import type { Table, Tables } from '../resources/stored.js';
import type { Stamp } from './stamp.js';
import type { Entry } from './state.js';

export interface Change<Row = unknown> {
  table: string;
  id: string;
  before: Entry<Row> | undefined;
  after: Entry<Row> | undefined;
}

/** What one revision changed, in an order that is the same in every DC. */
export interface Commit {
  revision: number;
  changes: Change[];
  stamp?: Stamp | undefined;
}

export function changesTo<T extends Table>(table: T, { changes }: Commit): Change<Tables[T]>[] {
  return changes.filter((change): change is Change<Tables[T]> => change.table === table);
}

const MOST_COMMITS = 10_000;
const MOST_BYTES = 32 * MiB;

/** The latest commits, from which watches resume. Revisions have no gaps, so a revision is also a position. */
export class History {
  readonly #commits = new Map<number, { commit: Commit; bytes: number }>();
  #bytes = 0;
  #floor = 0;

  /** Every commit after this revision is held. */
  get floor(): number {
    return this.#floor;
  }

  at(revision: number): Commit | undefined {
    return this.#commits.get(revision)?.commit;
  }

  reset(floor: number): void {
    this.#commits.clear();
    this.#bytes = 0;
    this.#floor = floor;
  }

  add(commit: Commit, bytes: number): void {
    this.#commits.set(commit.revision, { commit, bytes });
    this.#bytes += bytes;
    while (this.#commits.size > MOST_COMMITS || this.#bytes > MOST_BYTES) {
      this.#floor += 1;
      this.#bytes -= this.#commits.get(this.#floor)?.bytes ?? 0;
      this.#commits.delete(this.#floor);
    }
  }
}
