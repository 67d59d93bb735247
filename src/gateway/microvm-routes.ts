import { z } from 'zod';
import { openLogs } from '../control/host-calls.js';
import { requireRecord } from '../control/records.js';
import { collectionPath, recordSchema } from '../resources/kind.js';
import { microVmActionNames, microVmActions, microVmKind } from '../resources/microvm.js';
import type { Operation } from './operation.js';
import { logsQuery, preconditionOf } from './request-input.js';

const logsQuerySchema = logsQuery('Keep sending until the guest ends.');

const stopSchema = z.strictObject({ force: z.boolean().optional().describe('Give it no grace time.') });

export function microVmRoutes(): Operation[] {
  const path = `${collectionPath(microVmKind, '{project}')}/{name}`;
  const actions = microVmActionNames.map(
    (action): Operation => ({
      id: `${action}MicroVM`,
      tag: microVmKind.name,
      method: 'post',
      path: `${path}/${action}`,
      summary: microVmActions[action],
      access: microVmKind.access.write,
      body: action === 'start' ? z.strictObject({}) : stopSchema,
      headers: ['If-Match'],
      answers: { 200: { description: 'The record, with the change under way', schema: recordSchema(microVmKind) } },
      handle: async (call) => {
        const { force }: z.output<typeof stopSchema> = await call.body(
          action === 'start' ? z.strictObject({}) : stopSchema,
        );
        return call.write({
          op: 'act',
          action,
          force,
          project: call.project,
          name: call.name,
          ...preconditionOf(call.incoming),
        });
      },
    }),
  );
  const logs: Operation = {
    id: 'getMicroVMLogs',
    tag: microVmKind.name,
    method: 'get',
    path: `${path}/logs`,
    summary: "Read or follow a microVM's console",
    access: microVmKind.access.read,
    query: logsQuerySchema,
    answers: { 200: { description: 'The last 1Mi of output, as the guest wrote it', stream: 'text/plain' } },
    handle: (call) => {
      const { view, pki } = call.services;
      const { follow, tail } = call.query(logsQuerySchema);
      const vm = requireRecord(view, 'microvms', call).row;
      return {
        contentType: 'text/plain; charset=utf-8',
        open: (signal) => openLogs({ view, pki }, vm, { follow: follow === 'true', tail }, signal),
      };
    },
  };
  return [...actions, logs];
}
