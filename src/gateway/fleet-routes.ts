// The routes that any gateway passes straight to a host. They write nothing to the store, and so need no quorum.

import type { MethodDefinition } from '@grpc/grpc-js';
import { z } from 'zod';
import { askHost, readFromHost } from '../control/host-calls.js';
import { requireRecord } from '../control/records.js';
import { invalidField } from '../resources/errors.js';
import {
  cacheListSchema,
  evictRequestSchema,
  netTestRequestSchema,
  netTestResultSchema,
  packageSumSchema,
  storedPackageSchema,
  upgradeRequestSchema,
  upgradeStateSchema,
} from '../resources/fleet.js';
import { hostKind } from '../resources/host.js';
import { parseDuration } from '../resources/quantity.js';
import { fleetService, type HostCacheItem, type PackagePart } from '../rpc/fleet-contract.js';
import { asChunks, askOnce, sendAll } from '../rpc/streams.js';
import type { Call, Operation, Reply } from './operation.js';
import { logsQuery } from './request-input.js';

/** Within the time after which a client gives up on a read. */
const READ_MS = 2500;
const WORK_MS = 20_000;
const UPLOAD_MS = 3_600_000;

const logsQuerySchema = logsQuery('Keep sending, until the daemon stops.');
const packageQuerySchema = z.strictObject({ sha256: packageSumSchema.describe('Of the body.') });

function hostOf({ services, name: own }: Call, name = own): string {
  return requireRecord(services.view, 'hosts', { name }).id;
}

function ask<Request, Response>(
  call: Call,
  method: MethodDefinition<Request, Response>,
  request: Request,
  { timeoutMs = WORK_MS, host = call.name } = {},
): Promise<Response> {
  return askHost(call.services, hostOf(call, host), (client) => askOnce(client, method, request, timeoutMs));
}

function cacheReply({ services }: Call, { items }: { items: HostCacheItem[] }): Reply {
  const names = new Map(services.view.all('projects').map(({ id, row }) => [row.internal.uid, id]));
  const named = items.map(({ projectUid, ...item }) => ({ ...item, project: names.get(projectUid ?? '') }));
  return { status: 200, body: { items: named } };
}

async function netTest(call: Call): Promise<Reply> {
  const { to, seconds, maxMbps } = await call.body(netTestRequestSchema);
  if (to === hostOf(call)) throw invalidField('to', 'must be another host');
  const door = await ask(call, fleetService.awaitNetTest, {}, { host: to, timeoutMs: READ_MS });
  const timeoutMs = WORK_MS + 1000 * seconds;
  return { status: 200, body: await ask(call, fleetService.runNetTest, { door, seconds, maxMbps }, { timeoutMs }) };
}

async function storePackage(call: Call): Promise<Reply> {
  const { sha256 } = call.query(packageQuerySchema);
  const host = hostOf(call);
  const chunks = call.upload();
  async function* parts(): AsyncGenerator<PackagePart> {
    yield { sha256, data: Buffer.alloc(0) };
    yield* asChunks(chunks);
  }
  const body = await askHost(call.services, host, (client) =>
    sendAll(client, fleetService.storePackage, parts(), UPLOAD_MS),
  );
  return { status: 200, body };
}

export function fleetRoutes(): Operation[] {
  const route = (method: Operation['method'], step: string) =>
    ({
      tag: hostKind.name,
      method,
      path: `/api/v1/hosts/{name}/${step}`,
      access: 'cluster-admin',
      keepsNoAnswer: true,
    }) as const;
  return [
    {
      ...route('get', 'logs'),
      id: 'getHostLogs',
      summary: "Read or follow the log of a host's daemon",
      query: logsQuerySchema,
      answers: { 200: { description: 'Its last 1Mi, one JSON object to a line', stream: 'text/plain' } },
      handle: (call) => {
        const { follow, tail } = call.query(logsQuerySchema);
        const [host, request] = [hostOf(call), { follow: follow === 'true', tail }];
        return {
          contentType: 'text/plain; charset=utf-8',
          open: (signal) => readFromHost(call.services, host, fleetService.readLog, request, signal),
        };
      },
    },
    {
      ...route('get', 'cache'),
      id: 'listHostCache',
      summary: 'The images and weights that a host has',
      answers: { 200: { description: 'The largest first', schema: cacheListSchema } },
      handle: async (call) => cacheReply(call, await ask(call, fleetService.listCache, {}, { timeoutMs: READ_MS })),
    },
    {
      ...route('post', 'evict'),
      id: 'evictFromHostCache',
      summary: 'Remove images and weights from a host. If one of them is in use, none is removed',
      body: evictRequestSchema,
      answers: { 200: { description: 'What was removed', schema: cacheListSchema } },
      handle: async (call) => {
        const { ids = [], unused = false } = await call.body(evictRequestSchema);
        return cacheReply(call, await ask(call, fleetService.evict, { ids, unused }));
      },
    },
    {
      ...route('post', 'nettest'),
      id: 'testHostNetwork',
      summary: 'Measure latency and bandwidth from this host to another',
      body: netTestRequestSchema,
      answers: { 200: { description: 'The figures', schema: netTestResultSchema } },
      handle: netTest,
    },
    {
      ...route('put', 'package'),
      id: 'storeHostPackage',
      summary: 'Have a host check and unpack weft-host.tar.gz. It goes on with the release that it has',
      query: packageQuerySchema,
      upload: 'application/gzip',
      answers: { 200: { description: 'The name to upgrade to', schema: storedPackageSchema } },
      handle: storePackage,
    },
    {
      ...route('post', 'upgrade'),
      id: 'upgradeHost',
      summary: "Restart a host's daemon as a stored release, or as the previous one. If that fails, the host goes back",
      body: upgradeRequestSchema,
      answers: { 202: { description: 'The trial has begun', schema: upgradeStateSchema } },
      handle: async (call) => {
        const { release, timeout } = await call.body(upgradeRequestSchema);
        return {
          status: 202,
          body: await ask(call, fleetService.upgrade, { release, timeoutMs: parseDuration(timeout) }),
        };
      },
    },
    {
      ...route('get', 'upgrade'),
      id: 'getHostUpgrade',
      summary: "A host's releases, and how its latest upgrade fares",
      answers: { 200: { description: 'A trial is over once `trial` is absent', schema: upgradeStateSchema } },
      handle: async (call) => ({
        status: 200,
        body: await ask(call, fleetService.getUpgrade, {}, { timeoutMs: READ_MS }),
      }),
    },
  ];
}
