import { setImmediate } from 'node:timers/promises';
import { z } from 'zod';
import { occupancyOf } from '../control/host-map.js';
import { requireRecord } from '../control/records.js';
import type { View } from '../raft-view/view.js';
import { hostKind } from '../resources/host.js';
import { recordSchema, revisionSchema } from '../resources/kind.js';
import { microVmKind } from '../resources/microvm.js';
import { occupancySchema } from '../resources/occupancy.js';
import type { Operation, Serialized } from './operation.js';
import { pageReply } from './record-json.js';
import { readQuerySchema } from './request-input.js';

/** About a millisecond's work, after which other calls and heartbeats get their turn. */
const HOSTS_PER_SLICE = 20;

/** Each host is as it was at one moment, at `revision` or later. */
async function mapHosts(view: View): Promise<Serialized> {
  const { revision } = view;
  const items: string[] = [];
  for (const [index, { id }] of [...view.ordered('hosts')].entries()) {
    if (index % HOSTS_PER_SLICE === HOSTS_PER_SLICE - 1) await setImmediate();
    const host = view.get('hosts', id)?.row;
    if (host) items.push(JSON.stringify(occupancyOf(view, host)));
  }
  return { status: 200, json: `{"items":[${items.join(',')}]}\n`, revision };
}

export function occupancyRoutes(): Operation[] {
  const common = { tag: hostKind.name, method: 'get', access: hostKind.access.read, query: readQuerySchema } as const;
  const microVms = z.object({ items: z.array(recordSchema(microVmKind)), revision: revisionSchema });
  return [
    {
      ...common,
      id: 'getOccupancy',
      path: '/api/v1/occupancy',
      summary: 'What is used on each host, and who holds each GPU and MIG slice',
      answers: { 200: { description: 'In order of name', schema: occupancySchema } },
      handle: ({ services }) => mapHosts(services.view),
    },
    {
      ...common,
      id: 'listHostMicroVMs',
      path: '/api/v1/hosts/{name}/microvms',
      summary: 'The microVMs of all projects that have their disk on a host',
      answers: { 200: { description: 'In order of project and name', schema: microVms } },
      handle: (call) => {
        const { view } = call.services;
        const entries = view.find('microvms', 'host', requireRecord(view, 'hosts', call).id);
        entries.sort((a, b) => (a.id < b.id ? -1 : 1));
        return pageReply(entries, view.revision, undefined);
      },
    },
  ];
}
