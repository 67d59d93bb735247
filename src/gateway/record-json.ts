import { setImmediate } from 'node:timers/promises';
import type { Entry } from '../raft-view/state.js';
import type { Plural } from '../resources/kinds.js';
import { MiB } from '../resources/quantity.js';
import { etagOf, publicRecord, type Tables } from '../resources/stored.js';
import type { Serialized } from './operation.js';

/** For each kind. */
const MOST_KEPT_BYTES = MiB;
/** About a millisecond's work, after which other calls and heartbeats get their turn. */
const SLICE_BYTES = 128 * 1024;

type RecordEntry = Entry<Tables[Plural]>;

function jsonOf({ row, revision }: RecordEntry): string {
  return JSON.stringify(publicRecord(row, String(revision)));
}

/** The answers to the latest reads of single records. A change makes a new entry, so none is ever out of date. */
export class RecordReplies {
  #kept = new WeakMap<RecordEntry, Serialized>();
  #bytes = 0;

  of(entry: RecordEntry): Serialized {
    const kept = this.#kept.get(entry);
    if (kept) return kept;
    const reply = { status: 200, json: `${jsonOf(entry)}\n`, etag: etagOf(entry.row) };
    if (this.#bytes > MOST_KEPT_BYTES) {
      this.#kept = new WeakMap();
      this.#bytes = 0;
    }
    this.#bytes += reply.json.length;
    this.#kept.set(entry, reply);
    return reply;
  }
}

/** Entries never change, so the page is of one revision however long this takes. */
export async function pageReply(
  entries: readonly RecordEntry[],
  revision: number,
  next: string | undefined,
): Promise<Serialized> {
  const slices: Buffer[] = [];
  let text = '{"items":[';
  for (const [index, entry] of entries.entries()) {
    text += index === 0 ? jsonOf(entry) : `,${jsonOf(entry)}`;
    if (text.length < SLICE_BYTES) continue;
    slices.push(Buffer.from(text));
    text = '';
    await setImmediate();
  }
  slices.push(Buffer.from(`${text}],${JSON.stringify({ revision: String(revision), next }).slice(1)}\n`));
  return { status: 200, json: Buffer.concat(slices), revision };
}
