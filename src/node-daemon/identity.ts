import { join } from 'node:path';
import { z } from 'zod';
import { type ClientOptions, type Request, Transport } from '../client/transport.js';
import type { NodeConfig } from '../resources/config.js';
import { WeftError } from '../resources/errors.js';
import type { JoinAnswer } from '../resources/messages.js';
import { type Credential, createKey, publicKeyOf } from '../runtime/certificates.js';
import { readRequired, readState, writeState } from '../runtime/files.js';
import { signHostProof } from '../runtime/host-proof.js';

const identitySchema = z.object({ name: z.string(), key: z.string(), cert: z.string().optional() });

function identityFile(dir: string): string {
  return join(dir, 'identity.json');
}

/** This host's key, which is made and saved on first use, and its certificate if it has joined. */
export async function loadIdentity(dir: string, name: string): Promise<z.output<typeof identitySchema>> {
  const saved = await readState(identityFile(dir), identitySchema);
  if (saved?.cert && saved.name !== name) {
    throw new WeftError('environment', `${dir} belongs to the host ${saved.name}, but the config says ${name}`);
  }
  if (saved) return saved;
  const fresh = { name, key: createKey() };
  await writeState(identityFile(dir), fresh);
  return fresh;
}

/** Trades the join token for a certificate, and saves it. The private key never leaves this host. */
export async function joinCluster(
  dir: string,
  { name, joinTokenFile }: NodeConfig,
  connection: ClientOptions,
  signal: AbortSignal,
): Promise<Credential> {
  if (!joinTokenFile)
    throw new WeftError(
      'environment',
      `this host has not joined: set joinTokenFile to a token from "weft host token ${name}"`,
    );
  const { key } = await loadIdentity(dir, name);
  const token = (await readRequired(joinTokenFile, 'the join token')).trim();
  const cert = await askForCertificate(
    { ...connection, token },
    { path: `/api/v1/hosts/${name}/join`, body: { publicKey: publicKeyOf(key) }, signal },
  );
  await saveIdentity(dir, name, { key, cert });
  return { key, cert };
}

/** Trades proof of this host's key for a new certificate. */
export function renewCertificate(
  name: string,
  key: string,
  connection: ClientOptions,
  signal: AbortSignal,
): Promise<string> {
  return askForCertificate(
    { ...connection, token: () => signHostProof(name, key) },
    { path: `/api/v1/hosts/${name}/certificate`, repeatable: true, signal },
  );
}

export function saveIdentity(dir: string, name: string, { key, cert }: Credential): Promise<void> {
  return writeState(identityFile(dir), { name, key, cert });
}

async function askForCertificate(options: ClientOptions, request: Omit<Request, 'method'>): Promise<string> {
  const transport = new Transport(options, { withoutSni: true });
  const answer = await transport.json<JoinAnswer>({ method: 'POST', ...request }).finally(() => transport.close());
  return answer.certificate;
}
