import { z } from 'zod';
import type { Outcome } from '../control/commands.js';
import { drainOf } from '../control/drain.js';
import { requireRecord } from '../control/records.js';
import { hostCertificateName } from '../resources/addressing.js';
import { invalidField } from '../resources/errors.js';
import { hostActionNames, hostActions, hostKind } from '../resources/host.js';
import { recordSchema } from '../resources/kind.js';
import {
  drainSchema,
  joinAnswerSchema,
  joinRequestSchema,
  joinTokenRequestSchema,
  joinTokenSchema,
} from '../resources/messages.js';
import { parseDuration } from '../resources/quantity.js';
import { isP256Key, issueCertificate, keyHashOf } from '../runtime/certificates.js';
import { keyOfHostProof } from '../runtime/host-proof.js';
import { sha256 } from '../runtime/secrets.js';
import type { Operation, Services } from './operation.js';
import { preconditionOf, readQuerySchema } from './request-input.js';

async function certify({ pki, config }: Services, name: string, publicKey: string): Promise<Outcome> {
  const certificate = await issueCertificate(
    pki.hostsCa,
    { name, altNames: [hostCertificateName(name)], publicKey },
    parseDuration(config.certificateLifetime),
  );
  return { status: 200, body: { certificate } };
}

export function hostRoutes(): Operation[] {
  const actions = hostActionNames.map(
    (action): Operation => ({
      id: `${action}Host`,
      tag: hostKind.name,
      method: 'post',
      path: `/api/v1/hosts/{name}/${action}`,
      summary: hostActions[action],
      access: hostKind.access.write,
      body: z.strictObject({}),
      headers: ['If-Match'],
      answers: { 200: { description: 'The record', schema: recordSchema(hostKind) } },
      handle: async ({ name, body, write, incoming }) => {
        await body(z.strictObject({}));
        return write({ op: 'act-on-host', action, name, ...preconditionOf(incoming) });
      },
    }),
  );
  return [
    ...actions,
    {
      id: 'getHostDrain',
      tag: hostKind.name,
      method: 'get',
      path: '/api/v1/hosts/{name}/drain',
      summary: 'What still runs on a host, and what blocks its drain',
      access: hostKind.access.read,
      query: readQuerySchema,
      answers: { 200: { description: 'Both lists are empty once it is drained', schema: drainSchema } },
      handle: ({ name, services: { view } }) => ({
        status: 200,
        body: drainOf(view, requireRecord(view, 'hosts', { name }).row),
      }),
    },
    {
      id: 'createHostJoinToken',
      tag: hostKind.name,
      method: 'post',
      path: '/api/v1/hosts/{name}/token',
      summary: 'Make the token with which a host joins. It replaces the one before',
      access: hostKind.access.write,
      body: joinTokenRequestSchema,
      answers: { 201: { description: 'The token, which is not shown again', schema: joinTokenSchema } },
      handle: async (call) => {
        const { ttl } = await call.body(joinTokenRequestSchema);
        return call.write({ op: 'issue-join-token', name: call.name, ttlMs: parseDuration(ttl) });
      },
    },
    {
      id: 'joinHost',
      tag: hostKind.name,
      method: 'post',
      path: '/api/v1/hosts/{name}/join',
      summary: "Trade a join token, sent as the bearer token, for the host's certificate",
      access: 'join-token',
      body: joinRequestSchema,
      answers: { 200: { description: 'Joined', schema: joinAnswerSchema } },
      handle: async ({ name, token, services, body, write }) => {
        const { publicKey } = await body(joinRequestSchema);
        if (!isP256Key(publicKey)) throw invalidField('publicKey', 'must be a P-256 public key in PEM');
        const outcome = await write({ op: 'join', name, tokenHash: sha256(token), keyHash: keyHashOf(publicKey) });
        return outcome.status === 200 ? certify(services, name, publicKey) : outcome;
      },
    },
    {
      id: 'renewHostCertificate',
      tag: hostKind.name,
      method: 'post',
      path: '/api/v1/hosts/{name}/certificate',
      summary: 'Trade proof of the key that a host joined with, sent as the bearer token, for a new certificate',
      access: 'host-key',
      keepsNoAnswer: true,
      body: z.strictObject({}),
      answers: { 200: { description: 'The new certificate', schema: joinAnswerSchema } },
      handle: async ({ name, token, services, body }) => {
        await body(z.strictObject({}));
        return certify(services, name, await keyOfHostProof(name, token));
      },
    },
  ];
}
