import { z } from 'zod';
import { commonStatus, declareKind, type RecordOf } from './kind.js';
import { remoteAccessFields, remoteUrlSchema } from './remote.js';

const serverSchema = remoteUrlSchema.refine((text) => {
  const url = URL.parse(text);
  return url?.pathname === '/' && !url.search;
}, 'must have no path, like https://api.weft.example.com:7443');

/** A status is one row in the store. More models than this can still be used. */
export const MOST_MODELS_SHOWN = 256;

export const peerKind = declareKind({
  name: 'Peer',
  plural: 'peers',
  noun: 'peer',
  summary: 'Another Weft cluster, whose models can be offered here',
  inProject: false,
  access: { read: 'cluster-admin', write: 'cluster-admin', delete: 'cluster-admin' },
  spec: z
    .strictObject({
      servers: z.array(serverSchema).min(1).max(8).describe('Its gateways, tried in turn.'),
      ...remoteAccessFields,
      forwardTags: z.boolean().optional().describe("Whether it is told a call's Weft-Tags."),
    })
    .refine(({ keyFile, keySecret }) => !keyFile !== !keySecret, 'needs either keyFile or keySecret'),
  status: z.object({
    ...commonStatus,
    phase: z.enum(['Unknown', 'Ready', 'Unavailable']),
    reason: z.string().optional(),
    models: z.array(z.string()).optional().describe(`What it lists for its key: the first ${MOST_MODELS_SHOWN}.`),
  }),
  columns: ({ servers }, { phase, models, reason }) => ({
    PHASE: phase,
    SERVERS: servers.join(', '),
    MODELS: models?.length,
    REASON: reason,
  }),
});

export type Peer = RecordOf<typeof peerKind>;

export type PeerStatus = Pick<Peer['status'], 'phase' | 'reason' | 'models'>;
