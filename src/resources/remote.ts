// What is needed to call a server outside the cluster: a provider, or a peer.

import { z } from 'zod';
import { isTrustedUrl } from './config.js';
import { SYSTEM_PROJECT } from './image.js';
import { caSchema, keySchema, lineSchema, nameSchema } from './names.js';

export const remoteUrlSchema = lineSchema(2048)
  .refine(isTrustedUrl, { error: 'must be an https URL (plain http is for loopback only)', abort: true })
  .refine((text) => !/[\s#]/.test(text), 'must hold no space and no "#"')
  .refine((text) => {
    const url = URL.parse(text);
    return !url?.username && !url?.password;
  }, 'must hold no user or password: use keyFile or keySecret');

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
  ca: caSchema,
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
  model: remoteModelSchema
    .regex(/^[!-.0-~]+\/[!-~]+$/, 'must be PROJECT/NAME, as the peer lists it')
    .describe('As the peer lists it: PROJECT/NAME.'),
});

export type RemoteAccess = Pick<z.output<typeof externalSchema>, keyof typeof remoteAccessFields>;

/** The id of the secret that holds the key, if one does. `project` is a model's; a peer has none. */
export function keySecretId({ keySecret }: RemoteAccess, project = SYSTEM_PROJECT): string | undefined {
  return keySecret && `${keySecret.project ?? project}/${keySecret.name}`;
}

/** In bytes. An access token can be that long. */
export const LONGEST_KEY = 32 * 1024;

/** The key in a file's or a secret's text, if it can be sent in a header. */
export function keyIn(text: string): string | undefined {
  const key = text.trim();
  return key.length <= LONGEST_KEY && /^[!-~]+$/.test(key) ? key : undefined;
}
