import { z } from 'zod';
import { revisionSchema } from './kind.js';
import { duration } from './quantity.js';

export const lockTtlSchema = duration('1s', '24h');

export const acquireSchema = z.strictObject({ ttl: lockTtlSchema.default('10s') });

export const leaseSchema = z.strictObject({ lease: z.string().min(1).max(200) });

const fencingToken = revisionSchema.describe('Greater than that of every earlier holder.');

export const grantSchema = z.object({
  lease: z.string().describe('A secret. Whoever has it can renew and release.'),
  fencingToken,
  ttl: z.string(),
});
export type LockGrant = z.output<typeof grantSchema>;

export const heldLockSchema = z.object({
  name: z.string(),
  holder: z.string(),
  ttl: z.string(),
  acquiredAt: z.iso.datetime(),
  fencingToken,
});
export type LockInfo = z.output<typeof heldLockSchema>;
