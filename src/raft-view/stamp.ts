// Every commit also overwrites one key with its time and its authors. So each DC learns both with the changes, and no row has to hold them.

import type { IRequestOp } from 'etcd3';
import { z } from 'zod';

/** Outside the rows' prefix, so it is in no view and no backup. */
export const STAMP_KEY = Buffer.from('/weft/stamp/v1');

const causeSchema = z.object({ user: z.string(), knownAs: z.string().optional(), requestId: z.string().optional() });

const stampSchema = z.object({
  /** On the leader's clock, in milliseconds since 1970. */
  at: z.number(),
  /** Each with the rows that it wrote, as TABLE/ID. The leader's own changes have none. */
  causes: z.array(causeSchema.extend({ rows: z.array(z.string()) })),
});

export type Cause = z.output<typeof causeSchema>;
export type Stamp = z.output<typeof stampSchema>;

export function putStamp(stamp: Stamp): IRequestOp {
  return { request_put: { key: STAMP_KEY, value: Buffer.from(JSON.stringify(stamp)) } };
}

/** Nothing is decided from a stamp, so one that cannot be read is left out. */
export function readStamp(value: Buffer): Stamp | undefined {
  try {
    return stampSchema.parse(JSON.parse(value.toString()));
  } catch {
    return undefined;
  }
}
