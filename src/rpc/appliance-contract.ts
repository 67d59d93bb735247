// proto/appliance.proto, with each message parsed into a typed value as it arrives.
import { z } from 'zod';
import { applianceImageSchema, sha256Schema } from '../resources/appliance-image.js';
import { bundleSchema, releaseSchema } from '../resources/bundle.js';
import { bytes, method } from './contract.js';

const nothing = z.object({});
const stateSchema = z.object({
  current: releaseSchema,
  trial: releaseSchema.optional(),
  failure: z.string().optional(),
  ready: z.boolean(),
  files: z.array(z.string()),
});
const filePartSchema = z.object({ sha256: sha256Schema.optional(), data: bytes });
const tryRequestSchema = z.object({
  image: applianceImageSchema.optional(),
  bundle: bundleSchema,
  timeoutMs: z.int().min(1),
  force: z.boolean(),
});

export type ApplianceState = z.output<typeof stateSchema>;
export type FilePart = z.output<typeof filePartSchema>;
export type TryRequest = z.output<typeof tryRequestSchema>;

export const applianceService = {
  getAppliance: method('ApplianceService', 'GetAppliance', nothing, stateSchema),
  storeFile: method('ApplianceService', 'StoreFile', filePartSchema, nothing),
  tryRelease: method('ApplianceService', 'TryRelease', tryRequestSchema, stateSchema),
};
