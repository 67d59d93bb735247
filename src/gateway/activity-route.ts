import { z } from 'zod';
import { requireRecord } from '../control/records.js';
import { activitySchema } from '../resources/journal.js';
import { collectionPath } from '../resources/kind.js';
import { kinds } from '../resources/kinds.js';
import { duration, parseDuration } from '../resources/quantity.js';
import type { Operation } from './operation.js';

const querySchema = z.strictObject({
  span: duration('10s', '1h').optional().describe('How far back, from 10s to 1h. Default: 15m.'),
});

export function activityRoute(plural: 'functions' | 'models'): Operation {
  const kind = kinds[plural];
  return {
    id: `get${kind.name}Activity`,
    tag: kind.name,
    method: 'get',
    path: `${collectionPath(kind, '{project}')}/{name}/activity`,
    summary: `A ${kind.noun}'s replicas, queue, calls and latency over time`,
    access: kind.access.read,
    query: querySchema,
    answers: { 200: { description: 'From all gateways, oldest first', schema: activitySchema } },
    handle: async (call) => {
      const { view, journal } = call.services;
      const { span = '15m' } = call.query(querySchema);
      const { row } = requireRecord(view, plural, call);
      const pool = row.kind === 'Function' ? row.status.id : row.internal.pool;
      const ids = [...new Set([row.internal.uid, pool ?? row.internal.uid])];
      return { status: 200, body: await journal.activity(ids, row.status.ready, parseDuration(span)) };
    },
  };
}
