import { z } from 'zod';
import { noSuch } from '../control/grants.js';
import { openPoolLogs } from '../control/pool-logs.js';
import { requireRecord } from '../control/records.js';
import { replicasOf } from '../control/replicas.js';
import { functionKind, rollbackRequestSchema } from '../resources/function.js';
import { collectionPath, recordSchema } from '../resources/kind.js';
import { nameSchema } from '../resources/names.js';
import type { Operation } from './operation.js';
import { preconditionOf } from './record-routes.js';
import { countSchema, flagSchema } from './request-input.js';

const logsQuerySchema = z.strictObject({
  follow: flagSchema.describe('Keep sending, also for replicas that start later.'),
  tail: countSchema(0, 1_000_000).describe('Start this many lines from the end, for each replica.'),
  replica: nameSchema.optional().describe('Only this replica.'),
});

export function functionRoutes(): Operation[] {
  const path = `${collectionPath(functionKind, '{project}')}/{name}`;
  const rollback: Operation = {
    id: 'rollBackFunction',
    tag: functionKind.name,
    method: 'post',
    path: `${path}/rollback`,
    summary: 'Go back to the spec and the pinned image of an earlier version',
    access: functionKind.access.write,
    body: rollbackRequestSchema,
    headers: ['If-Match'],
    answers: {
      200: { description: 'The record, with that as its newest version', schema: recordSchema(functionKind) },
    },
    handle: async (call) => {
      const { to } = await call.body(rollbackRequestSchema);
      return call.write({ op: 'roll-back', to, project: call.project, name: call.name, ...preconditionOf(call) });
    },
  };
  const logs: Operation = {
    id: 'getFunctionLogs',
    tag: functionKind.name,
    method: 'get',
    path: `${path}/logs`,
    summary: "Read or follow the consoles of a function's replicas",
    access: functionKind.access.read,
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
      const { id } = requireRecord(view, 'functions', call).row.status;
      const known = [...replicasOf(view, id).map(({ name }) => name), view.get('pools', id)?.row.lastFailure?.replica];
      if (replica !== undefined && !known.includes(replica)) throw noSuch('replica', replica);
      return {
        contentType: 'text/plain; charset=utf-8',
        open: async (signal) => openPoolLogs({ view, pki }, id, { follow: follow === 'true', tail, replica }, signal),
      };
    },
  };
  return [rollback, logs];
}
