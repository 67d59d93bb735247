import { z } from 'zod';
import { commonStatus, declareKind, type RecordOf } from './kind.js';
import { caSchema } from './names.js';

const host = z
  .string()
  .max(260)
  .toLowerCase()
  .regex(
    /^([a-z0-9]([a-z0-9.-]*[a-z0-9])?|\[[0-9a-f:]+\])(:\d{1,5})?$/,
    'must be HOST or HOST:PORT, with no scheme or path',
  );

export const registryKind = declareKind({
  name: 'Registry',
  plural: 'registries',
  noun: 'registry',
  summary: 'A server that tenants may fetch images or weights from although its address is internal',
  inProject: false,
  access: { read: 'signed-in', write: 'cluster-admin', delete: 'cluster-admin' },
  spec: z.strictObject({
    host: host.describe('Exactly as image references or the URLs of weights write it, with the port if they have one.'),
    plainHttp: z.boolean().optional(),
    ca: caSchema,
    otherHosts: z
      .array(host)
      .max(16)
      .optional()
      .describe('Its token server and the stores that it redirects to, if those are internal.'),
  }),
  status: z.object(commonStatus),
  columns: ({ host, plainHttp, otherHosts }) => ({
    HOST: host,
    PROTOCOL: plainHttp ? 'http' : 'https',
    'OTHER HOSTS': otherHosts?.join(', '),
  }),
});

export type Registry = RecordOf<typeof registryKind>;
