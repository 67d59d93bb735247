import { z } from 'zod';
import { commonStatus, declareKind, type RecordOf } from './kind.js';

export const userKind = declareKind({
  name: 'User',
  plural: 'users',
  noun: 'user',
  summary: 'Someone who has signed in. The record grants nothing',
  inProject: false,
  access: { read: 'cluster-admin', write: 'cluster-admin', delete: 'cluster-admin' },
  spec: z.strictObject({}),
  status: z.object({
    ...commonStatus,
    subject: z.string().optional(),
    issuer: z.string().optional(),
    email: z.string().optional().describe('Present when the issuer has verified it.'),
  }),
  columns: (_spec, status) => ({ SUBJECT: status.subject, EMAIL: status.email }),
});

export type User = RecordOf<typeof userKind>;

/** The name of a user whose subject is no DNS label. */
export const HASHED_USER_NAME = /^u-[0-9a-f]{20}$/;
