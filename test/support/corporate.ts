import { createPrivateKey } from 'node:crypto';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { pino } from 'pino';
import { createAuthority, createKey, issueCertificate } from '../../src/runtime/certificates.js';
import { tempDir } from './scope.js';

export const DAY_MS = 86_400_000;

/** A CA that is not the cluster's. What it issues comes with its chain, as text and as files. */
export async function corporateCa(scope) {
  const authority = await createAuthority('Corporate CA');
  const save = (text) => {
    const file = join(tempDir(scope), 'file.pem');
    writeFileSync(file, text);
    return file;
  };
  const issue = async (altNames, { key = createKey(), lifetimeMs = 365 * DAY_MS } = {}) => {
    const cert =
      (await issueCertificate(authority, { name: 'corporate', altNames, publicKey: key }, lifetimeMs)) + authority.cert;
    return { cert, key, files: { tlsCertFile: save(cert), tlsKeyFile: save(key) } };
  };
  return { ca: authority.cert, trustedCaFile: save(authority.cert), issue };
}

export function encrypted(key, type) {
  return createPrivateKey(key).export({ type, format: 'pem', cipher: 'aes-256-cbc', passphrase: 'secret' });
}

/** A log whose lines can be read back. */
export function keptLog() {
  const lines = [];
  return { log: pino({}, { write: (line) => lines.push(line) }), text: () => lines.join('') };
}

export async function metricOf(address, port, name) {
  const text = await (await fetch(`http://${address}:${port}/metrics`)).text();
  return Number(new RegExp(`^${name} (\\S+)`, 'm').exec(text)?.[1]);
}
