// Which certificate the gateway shows to whom.
import type { SecureContextOptions, TlsOptions } from 'node:tls';
import type { Registry } from 'prom-client';
import type { AgentConfig } from '../resources/config.js';
import { WeftError } from '../resources/errors.js';
import { applianceName } from '../resources/names.js';
import type { Credential } from '../runtime/certificates.js';
import { readRequired } from '../runtime/files.js';
import type { Log } from '../runtime/log.js';
import { gauge } from '../runtime/metrics.js';
import { parseOwnCertificate } from '../runtime/own-certificate.js';
import { startLoop } from '../runtime/waiting.js';

const WARN_EVERY_MS = 86_400_000;

/**
 * Node adds a certificate that SNI chose beside the default one if their keys are of different types, and OpenSSL then
 * picks by this order. The cluster's key is ECDSA, so that comes last.
 */
const SIGNATURES = [
  'ed25519:ed448',
  'rsa_pss_rsae_sha256:rsa_pss_rsae_sha384:rsa_pss_rsae_sha512',
  'rsa_pss_pss_sha256:rsa_pss_pss_sha384:rsa_pss_pss_sha512',
  'rsa_pkcs1_sha256:rsa_pkcs1_sha384:rsa_pkcs1_sha512',
  'ecdsa_secp256r1_sha256:ecdsa_secp384r1_sha384:ecdsa_secp521r1_sha512',
].join(':');

export function clusterCertificateOptions({ cert, key }: Credential): SecureContextOptions {
  return { cert, key, sigalgs: SIGNATURES, honorCipherOrder: true };
}

/** Shows the operator's certificate, if there is one, to clients that ask for a name which it covers. */
export async function ownCertificateOptions(
  { tlsCertFile, tlsKeyFile, dc, zone }: AgentConfig,
  log: Log,
  metrics: Registry,
  signal: AbortSignal,
): Promise<TlsOptions> {
  if (!tlsCertFile && !tlsKeyFile) return {};
  if (!tlsCertFile || !tlsKeyFile) throw new WeftError('invalid', 'set both tlsCertFile and tlsKeyFile, or neither');
  const own = parseOwnCertificate(
    await readRequired(tlsCertFile, 'tlsCertFile'),
    await readRequired(tlsKeyFile, 'tlsKeyFile'),
  );
  gauge(
    metrics,
    'weft_own_certificate_expiry_timestamp_seconds',
    'When tlsCertFile ends, in Unix time',
    () => own.expiresAtMs / 1000,
  );
  const warn = (): void => {
    for (const warning of own.warnings([applianceName(dc, zone), `api.${zone}`])) log.warn(warning);
  };
  startLoop(warn, { everyMs: WARN_EVERY_MS, signal, onError: () => {} });
  return { SNICallback: (name, done) => done(null, own.covers(name) ? own.context : undefined) };
}
