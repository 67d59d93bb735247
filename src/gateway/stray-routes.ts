import { requireRecord } from '../control/records.js';
import { straysOn } from '../control/strays.js';
import { hostKind } from '../resources/host.js';
import { discardRequestSchema, straysSchema } from '../resources/messages.js';
import type { Operation } from './operation.js';
import { readQuerySchema } from './request-input.js';

export function strayRoutes(): Operation[] {
  return [
    {
      id: 'listHostStrays',
      tag: hostKind.name,
      method: 'get',
      path: '/api/v1/hosts/{name}/strays',
      summary: 'The guests on a host that a new or restored cluster has no record of',
      access: hostKind.access.read,
      query: readQuerySchema,
      answers: { 200: { description: 'OK', schema: straysSchema } },
      handle: ({ name, services: { view } }) => ({
        status: 200,
        body: { items: straysOn(view, requireRecord(view, 'hosts', { name }).id) },
      }),
    },
    {
      id: 'discardHostStray',
      tag: hostKind.name,
      method: 'post',
      path: '/api/v1/hosts/{name}/discard',
      summary: 'Stop a stray, and delete its scratch disk. Its volumes are kept',
      access: hostKind.access.write,
      body: discardRequestSchema,
      answers: { 202: { description: 'What it holds is free once the host has removed it' } },
      handle: async ({ name, body, write }) =>
        write({ op: 'discard-stray', name, ...(await body(discardRequestSchema)) }),
    },
  ];
}
