import type { Registry } from 'prom-client';
import { applianceName } from '../resources/addressing.js';
import type { AgentConfig } from '../resources/config.js';
import { WeftError } from '../resources/errors.js';
import type { Credential } from '../runtime/certificates.js';
import { readRequired } from '../runtime/files.js';
import type { Log } from '../runtime/log.js';
import { gauge } from '../runtime/metrics.js';
import { parseOwnCertificate } from '../runtime/own-certificate.js';
import { startLoop } from '../runtime/waiting.js';

const WARN_EVERY_MS = 86_400_000;

/** Reads the operator's certificate, if there is one, and warns while it is unfit. */
export async function watchOwnCertificate(
  { tlsCertFile, tlsKeyFile, dc, zone }: AgentConfig,
  log: Log,
  metrics: Registry,
  signal: AbortSignal,
): Promise<Credential | undefined> {
  if (!tlsCertFile && !tlsKeyFile) return undefined;
  if (!tlsCertFile || !tlsKeyFile) throw new WeftError('invalid', 'set both tlsCertFile and tlsKeyFile, or neither');
  const cert = await readRequired(tlsCertFile, 'tlsCertFile');
  const key = await readRequired(tlsKeyFile, 'tlsKeyFile');
  const own = parseOwnCertificate(cert, key);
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
  return { cert, key };
}
