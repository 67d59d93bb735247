// The keys of a cluster, and the share of them that each appliance holds in its `pkiDir`.

import { createPrivateKey } from 'node:crypto';
import { join } from 'node:path';
import { SignJWT } from 'jose';
import { z } from 'zod';
import { applianceName } from '../resources/addressing.js';
import { type AgentConfig, addressesOf } from '../resources/config.js';
import { WeftError } from '../resources/errors.js';
import { type Credential, createAuthority, createKey, issueCertificate, publicKeyOf } from './certificates.js';
import { readRequired, readState, stateText, writeAtomic, writeState } from './files.js';
import { createKeyring, type Keyring, randomId } from './secrets.js';
import type { Notifier } from './waiting.js';

/** The issuer of admin tokens that the cluster's own key signs, and that need no OIDC issuer. */
export const CLUSTER_ISSUER = 'weft:cluster';

const credentialSchema = z.object({ cert: z.string(), key: z.string() });
const keyringSchema = z.object({ current: z.string(), keys: z.record(z.string(), z.string()) });
const clusterKeysSchema = z.object({
  agentsCa: credentialSchema,
  hostsCa: credentialSchema,
  adminKey: z.string(),
  keyring: keyringSchema,
});

export type ClusterKeys = z.output<typeof clusterKeysSchema>;

export const pkiFiles = {
  ca: 'ca.pem',
  caKey: 'ca-key.pem',
  cert: 'agent.pem',
  key: 'agent-key.pem',
  hostsCa: 'hosts-ca.pem',
  hostsCaKey: 'hosts-ca-key.pem',
  adminPublicKey: 'admin-public-key.pem',
  keyring: 'keyring.json',
};

/** What one end of a mutual TLS connection shows, and the CA that it trusts. */
export interface MutualTls extends Credential {
  ca: string;
  /** Fires after `cert` was replaced in this very object. The key stays. Whatever holds a copy must take a new one. */
  renewed?: Notifier | undefined;
}

export interface AgentPki {
  /** Trusts the agents' CA alone. */
  tls: MutualTls;
  hostsCa: Credential;
  adminPublicKey: string;
  keyring: Keyring;
}

export async function loadOrCreateClusterKeys(path: string): Promise<ClusterKeys> {
  const existing = await readState(path, clusterKeysSchema);
  if (existing) return existing;
  const id = randomId().slice(0, 8);
  const keys = {
    agentsCa: await createAuthority(`Weft agents CA ${id}`),
    hostsCa: await createAuthority(`Weft hosts CA ${id}`),
    adminKey: createKey(),
    keyring: createKeyring(),
  };
  await writeState(path, keys);
  return keys;
}

/** What every appliance holds, by file name. With the CA's key an agent makes and renews its own certificate. */
export function sharedPkiFiles(keys: ClusterKeys): Record<string, string> {
  return {
    [pkiFiles.ca]: keys.agentsCa.cert,
    [pkiFiles.caKey]: keys.agentsCa.key,
    [pkiFiles.hostsCa]: keys.hostsCa.cert,
    [pkiFiles.hostsCaKey]: keys.hostsCa.key,
    [pkiFiles.adminPublicKey]: publicKeyOf(keys.adminKey),
    [pkiFiles.keyring]: stateText(keys.keyring),
  };
}

/** The names in an agent's certificate. */
export function agentNames(
  dc: Omit<AgentConfig['dcs'][number], 'host'>,
  zone: string,
): { name: string; altNames: string[] } {
  // etcd checks a peer's source address against its certificate. On loopback every source is 127.0.0.1, which QEMU's
  // user networking shows to a guest as 10.0.2.2.
  const sources = dc.address.startsWith('127.') ? ['127.0.0.1', '10.0.2.2'] : [];
  const altNames = new Set([applianceName(dc.name, zone), `api.${zone}`, ...addressesOf(dc), ...sources]);
  return { name: `weft-${dc.name}`, altNames: [...altNames] };
}

export async function writeAgentPki(
  dir: string,
  keys: ClusterKeys,
  dc: Omit<AgentConfig['dcs'][number], 'host'>,
  zone: string,
): Promise<void> {
  const key = createKey();
  await Promise.all([
    ...Object.entries(sharedPkiFiles(keys)).map(([file, text]) => writeAtomic(join(dir, file), text)),
    writeAtomic(
      join(dir, pkiFiles.cert),
      await issueCertificate(keys.agentsCa, { ...agentNames(dc, zone), publicKey: key }),
    ),
    writeAtomic(join(dir, pkiFiles.key), key),
  ]);
}

/** Without `own`, the agent's certificate and key are read from `dir` too. */
export async function readAgentPki(dir: string, own?: Credential): Promise<AgentPki> {
  const read = (file: string): Promise<string> => readRequired(join(dir, file), 'a file of pkiDir');
  const ca = await read(pkiFiles.ca);
  const tls = { ca, ...(own ?? { cert: await read(pkiFiles.cert), key: await read(pkiFiles.key) }) };
  const keyring = await readState(join(dir, pkiFiles.keyring), keyringSchema);
  if (!keyring) throw new WeftError('environment', `${join(dir, pkiFiles.keyring)} does not exist`);
  return {
    tls,
    hostsCa: { cert: await read(pkiFiles.hostsCa), key: await read(pkiFiles.hostsCaKey) },
    adminPublicKey: await read(pkiFiles.adminPublicKey),
    keyring,
  };
}

export function signAdminToken(keys: ClusterKeys, subject: string, ttlSeconds: number): Promise<string> {
  return new SignJWT({ groups: ['weft:admin'] })
    .setProtectedHeader({ alg: 'ES256' })
    .setIssuer(CLUSTER_ISSUER)
    .setAudience(CLUSTER_ISSUER)
    .setSubject(subject)
    .setIssuedAt()
    .setExpirationTime(`${ttlSeconds}s`)
    .sign(createPrivateKey(keys.adminKey));
}
