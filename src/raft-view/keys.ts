import { STORE_FORMAT, type Table } from '../resources/stored.js';

/** Holds the format version and the revision base. It is outside the versioned prefix, so any release can read it. */
export const CLUSTER_KEY = Buffer.from('/weft/cluster');

const PREFIX = `/weft/v${STORE_FORMAT}/`;

export const ALL_ROWS = { key: Buffer.from(PREFIX), range_end: Buffer.from(`${PREFIX.slice(0, -1)}0`) };

export function keyOf(table: Table, id: string): Buffer {
  return Buffer.from(`${PREFIX}${table}/${id}`);
}

export const EPOCH_ID = 'current';
export const EPOCH_KEY = keyOf('epoch', EPOCH_ID);

export function parseKey(key: Buffer): { table: string; id: string } | undefined {
  const text = key.toString();
  const slash = text.indexOf('/', PREFIX.length);
  if (!text.startsWith(PREFIX) || slash < 0) return undefined;
  return { table: text.slice(PREFIX.length, slash), id: text.slice(slash + 1) };
}
