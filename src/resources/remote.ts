// What is needed to call a server outside the cluster: a provider, or a peer.

import { z } from 'zod';
import { isTrustedUrl } from './config.js';
import { keySchema, lineSchema, nameSchema } from './names.js';

export const remoteUrlSchema = z
  .string()
  .max(2048)
  .refine(isTrustedUrl, 'must be an https URL (plain http is for loopback only)');

export const remoteModelSchema = lineSchema(256).min(1);

export const remoteAccessFields = {
  keyFile: keySchema.optional().describe("A plain name in each agent's key folder. It is read again when it changes."),
  keySecret: z
    .strictObject({
      project: nameSchema.optional().describe("Default: the model's own, or weft-system for a peer."),
      name: nameSchema,
      key: keySchema,
    })
    .optional(),
  ca: z
    .string()
    .max(65_536)
    .includes('BEGIN CERTIFICATE', 'must be a certificate in PEM')
    .optional()
    .describe("Trusted beside the system's CAs."),
};

export const externalSchema = z
  .strictObject({
    url: remoteUrlSchema.describe('The base of an OpenAI-compatible API, such as https://llm.example.com/v1.'),
    model: remoteModelSchema.optional().describe("Its name there. Default: the model's name."),
    ...remoteAccessFields,
  })
  .refine(({ keyFile, keySecret }) => !keyFile || !keySecret, 'takes keyFile or keySecret, not both');

export const peerModelSchema = z.strictObject({
  name: nameSchema.describe('A Peer.'),
  model: remoteModelSchema.describe('As the peer lists it: PROJECT/NAME.'),
});
