import { existsSync } from 'node:fs';
import { join } from 'node:path';
import type { AgentConfig } from '../resources/config.js';
import { messageOf, WeftError } from '../resources/errors.js';
import { parseDuration } from '../resources/quantity.js';
import {
  type Credential,
  createKey,
  expiryOf,
  isIssuedAs,
  isP256Key,
  issueCertificate,
  needsRenewal,
  publicKeyOf,
} from '../runtime/certificates.js';
import { readIfPresent, readRequired, writeAtomic } from '../runtime/files.js';
import type { Log } from '../runtime/log.js';
import { type AgentPki, agentNames, pkiFiles, readAgentPki } from '../runtime/pki.js';
import type { Running } from '../runtime/teardown.js';
import { Notifier, startLoop } from '../runtime/waiting.js';
import { ownDc } from './addresses.js';

const DAY_MS = 86_400_000;

/** Where etcd and NATS read the agent's certificate. It is the agent's own if `pkiDir` has the CA's key. */
export function tlsFiles({ pkiDir, dataDir }: AgentConfig): Record<'ca' | 'cert' | 'key', string> {
  const dir = existsSync(join(pkiDir, pkiFiles.caKey)) ? join(dataDir, 'tls') : pkiDir;
  return { ca: join(pkiDir, pkiFiles.ca), cert: join(dir, pkiFiles.cert), key: join(dir, pkiFiles.key) };
}

async function readAuthority(pkiDir: string): Promise<Credential | undefined> {
  const keyFile = join(pkiDir, pkiFiles.caKey);
  const key = await readIfPresent(keyFile);
  if (key === undefined) return undefined;
  const cert = await readRequired(join(pkiDir, pkiFiles.ca), 'a file of pkiDir');
  if (!isP256Key(key) || !isP256Key(cert) || publicKeyOf(key) !== publicKeyOf(cert))
    throw new WeftError('environment', `${keyFile} is not the key of the ${pkiFiles.ca} beside it`);
  return { cert, key };
}

/** Gives `cert` if it is still good, and otherwise a new one, which is on disk by then. */
async function keepGood(config: AgentConfig, authority: Credential, { cert, key }: Credential): Promise<string> {
  const wanted = { ...agentNames(ownDc(config), config.zone), publicKey: key };
  const lifetimeMs = parseDuration(config.certificateLifetime);
  if (isIssuedAs(cert, authority.cert, wanted) && !needsRenewal(cert) && expiryOf(cert) <= Date.now() + lifetimeMs)
    return cert;
  const issued = await issueCertificate(authority, wanted, lifetimeMs);
  await writeAtomic(tlsFiles(config).cert, issued);
  return issued;
}

async function loadOrCreate(config: AgentConfig, authority: Credential): Promise<Credential> {
  const files = tlsFiles(config);
  let key = (await readIfPresent(files.key)) ?? '';
  if (!isP256Key(key)) {
    key = createKey();
    await writeAtomic(files.key, key);
  }
  return { key, cert: await keepGood(config, authority, { key, cert: (await readIfPresent(files.cert)) ?? '' }) };
}

/** Reads `pkiDir`, makes the agent's certificate if need be, and renews it in place until stopped. */
export async function openAgentPki(config: AgentConfig, log: Log): Promise<Running & { pki: AgentPki }> {
  const authority = await readAuthority(config.pkiDir);
  const pki = await readAgentPki(config.pkiDir, authority && (await loadOrCreate(config, authority)));
  const { tls } = pki;
  const renewed = new Notifier();
  tls.renewed = renewed;
  const expiresAt = (): string => new Date(expiryOf(tls.cert)).toISOString();
  const pass = async (): Promise<void> => {
    if (!authority) {
      if (needsRenewal(tls.cert))
        log.warn(
          { expiresAt: expiresAt() },
          `the agent's certificate nears its end, and cannot be renewed: put ${pkiFiles.caKey} or a new ${pkiFiles.cert} in ${config.pkiDir}, and restart the agent`,
        );
      return;
    }
    const cert = await keepGood(config, authority, tls);
    if (cert === tls.cert) return;
    tls.cert = cert;
    renewed.notify();
    log.info({ expiresAt: expiresAt() }, "renewed the agent's certificate");
  };
  const stopping = new AbortController();
  const { done } = startLoop(pass, {
    everyMs: authority ? Math.min(parseDuration(config.certificateLifetime) / 40, 60_000) : DAY_MS,
    signal: stopping.signal,
    onError: (error) => log.error({ cause: messageOf(error) }, "cannot renew the agent's certificate"),
  });
  return {
    pki,
    stop: () => {
      stopping.abort();
      return done;
    },
  };
}
