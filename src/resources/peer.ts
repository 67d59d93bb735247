import { z } from 'zod';
import { commonStatus, declareKind, type RecordOf } from './kind.js';
import { remoteAccessFields, remoteUrlSchema } from './remote.js';

export const peerKind = declareKind({
  name: 'Peer',
  plural: 'peers',
  noun: 'peer',
  summary: 'Another Weft cluster, whose models can be offered here',
  inProject: false,
  access: { read: 'cluster-admin', write: 'cluster-admin', delete: 'cluster-admin' },
  spec: z
    .strictObject({
      servers: z.array(remoteUrlSchema).min(1).max(8).describe('Its gateways, tried in order.'),
      ...remoteAccessFields,
      forwardTags: z.boolean().optional().describe("Whether it is told a call's Weft-Tags."),
    })
    .refine(({ keyFile, keySecret }) => !keyFile !== !keySecret, 'needs either keyFile or keySecret'),
  status: z.object({
    ...commonStatus,
    phase: z.enum(['Unknown', 'Ready', 'Unavailable']),
    reason: z.string().optional(),
    models: z.array(z.string()).optional().describe('What it lists for its key.'),
  }),
  columns: ({ servers }, { phase, models, reason }) => ({
    PHASE: phase,
    SERVERS: servers.join(', '),
    MODELS: models?.length,
    REASON: reason,
  }),
});

export type Peer = RecordOf<typeof peerKind>;
