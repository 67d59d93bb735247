import { requireRecord } from '../control/records.js';
import { functionKind, rollbackRequestSchema } from '../resources/function.js';
import { collectionPath, recordSchema } from '../resources/kind.js';
import { activityRoute } from './activity-route.js';
import type { Operation } from './operation.js';
import { poolLogsRoute } from './pool-logs-route.js';
import { preconditionOf } from './request-input.js';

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
      return call.write({
        op: 'roll-back',
        to,
        project: call.project,
        name: call.name,
        ...preconditionOf(call.incoming),
      });
    },
  };
  return [
    rollback,
    activityRoute('functions'),
    poolLogsRoute(functionKind, (call) => requireRecord(call.services.view, 'functions', call).row.status.id),
  ];
}
