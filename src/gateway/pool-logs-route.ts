import { noSuch } from '../control/grants.js';
import { openPoolLogs } from '../control/pool-logs.js';
import { replicasOf } from '../control/replicas.js';
import { collectionPath, type Kind } from '../resources/kind.js';
import { nameSchema } from '../resources/names.js';
import type { Call, Operation } from './operation.js';
import { logsQuery } from './request-input.js';

const logsQuerySchema = logsQuery(
  'Keep sending, also for replicas that start later.',
  'Start this many lines from the end, for each replica.',
).extend({ replica: nameSchema.optional().describe('Only this replica.') });

/** For a kind whose records have a pool. `poolOf` gives its id, or throws. */
export function poolLogsRoute(kind: Kind, poolOf: (call: Call) => string): Operation {
  return {
    id: `get${kind.name}Logs`,
    tag: kind.name,
    method: 'get',
    path: `${collectionPath(kind, '{project}')}/{name}/logs`,
    summary: `Read or follow the consoles of a ${kind.noun}'s replicas`,
    access: kind.access.read,
    query: logsQuerySchema,
    answers: {
      200: {
        description: "Lines that begin with their replica's name, also the last ones of the latest replica that failed",
        stream: 'text/plain',
      },
    },
    handle: (call) => {
      const { view, pki } = call.services;
      const { follow, tail, replica } = call.query(logsQuerySchema);
      const id = poolOf(call);
      const known = [...replicasOf(view, id).map(({ name }) => name), view.get('pools', id)?.row.lastFailure?.replica];
      if (replica !== undefined && !known.includes(replica)) throw noSuch('replica', replica);
      return {
        contentType: 'text/plain; charset=utf-8',
        open: async (signal) => openPoolLogs({ view, pki }, id, { follow: follow === 'true', tail, replica }, signal),
      };
    },
  };
}
