// proto/fleet.proto, with each message parsed into a typed value as it arrives.
import { z } from 'zod';
import {
  cacheIdSchema,
  cacheItemSchema,
  netTestRequestSchema,
  netTestResultSchema,
  packageSumSchema,
  storedPackageSchema,
  upgradeStateSchema,
} from '../resources/fleet.js';
import { portSchema } from '../resources/names.js';
import { bytes, method } from './contract.js';

const nothing = z.object({});
const logSchema = z.object({ follow: z.boolean(), tail: z.int().optional() });
const itemSchema = cacheItemSchema.omit({ project: true }).extend({ projectUid: z.string().optional() });
const itemsSchema = z.object({ items: z.array(itemSchema) });
const evictSchema = z.object({ ids: z.array(cacheIdSchema), unused: z.boolean() });
const doorSchema = z.object({ address: z.ipv4(), port: portSchema, token: z.string().length(20) });
const { seconds, maxMbps } = netTestRequestSchema.shape;
const runSchema = z.object({ door: doorSchema, seconds, maxMbps });
const partSchema = z.object({ sha256: packageSumSchema.optional(), data: bytes });
const upgradeSchema = storedPackageSchema.extend({ timeoutMs: z.int() });

export type ReadLogRequest = z.output<typeof logSchema>;
export type HostCacheItem = z.output<typeof itemSchema>;
export type EvictRequest = z.output<typeof evictSchema>;
export type NetTestDoor = z.output<typeof doorSchema>;
export type RunNetTestRequest = z.output<typeof runSchema>;
export type PackagePart = z.output<typeof partSchema>;
export type UpgradeRequest = z.output<typeof upgradeSchema>;

export const fleetService = {
  readLog: method('FleetService', 'ReadLog', logSchema, z.object({ data: bytes })),
  listCache: method('FleetService', 'ListCache', nothing, itemsSchema),
  evict: method('FleetService', 'Evict', evictSchema, itemsSchema),
  awaitNetTest: method('FleetService', 'AwaitNetTest', nothing, doorSchema),
  runNetTest: method('FleetService', 'RunNetTest', runSchema, netTestResultSchema),
  storePackage: method('FleetService', 'StorePackage', partSchema, storedPackageSchema),
  getUpgrade: method('FleetService', 'GetUpgrade', nothing, upgradeStateSchema),
  upgrade: method('FleetService', 'Upgrade', upgradeSchema, upgradeStateSchema),
};
