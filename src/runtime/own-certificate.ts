// A certificate for the gateway that comes from the operator's CA, not the cluster's.
import { createPrivateKey, type KeyObject, type X509Certificate } from 'node:crypto';
import { isIP } from 'node:net';
import { createSecureContext, type SecureContext } from 'node:tls';
import { messageOf, WeftError } from '../resources/errors.js';
import { certificatesIn } from './pem.js';

const WARN_MS = 30 * 86_400_000;

interface OwnCertificate {
  context: SecureContext;
  expiresAtMs: number;
  covers(name: string): boolean;
  /** What is wrong now, or will be soon, for clients that call the gateway by `names`. */
  warnings(names: readonly string[]): string[];
}

function readKey(key: string): KeyObject {
  if (/BEGIN ENCRYPTED PRIVATE KEY|Proc-Type: 4,ENCRYPTED/.test(key)) {
    throw new WeftError(
      'invalid',
      'the TLS key is encrypted: "openssl pkey -in FILE" prints it without its passphrase',
    );
  }
  try {
    return createPrivateKey(key);
  } catch {
    throw new WeftError('invalid', 'the TLS key file holds no private key in PEM');
  }
}

function timeWarnings({ validFrom, validTo }: X509Certificate, what: string): string[] {
  const when = (date: string): string => new Date(date).toISOString();
  const leftMs = Date.parse(validTo) - Date.now();
  if (leftMs < 0) return [`${what} expired at ${when(validTo)}`];
  if (Date.parse(validFrom) > Date.now()) return [`${what} is not valid before ${when(validFrom)}`];
  return leftMs < WARN_MS ? [`${what} ends within 30 days, at ${when(validTo)}`] : [];
}

/** `cert` is the gateway's certificate and then its chain. Throws if TLS cannot use the pair; it may have expired. */
export function parseOwnCertificate(cert: string, key: string): OwnCertificate {
  const [own, ...chain] = certificatesIn(cert, 'the TLS certificate file');
  if (!own.checkPrivateKey(readKey(key))) {
    throw new WeftError(
      'invalid',
      "the TLS key does not match the certificate. The gateway's own must come first in its file, then the chain",
    );
  }
  let context: SecureContext;
  try {
    context = createSecureContext({ cert, key });
  } catch (error) {
    throw new WeftError('invalid', `the TLS certificate cannot be used: ${messageOf(error)}`);
  }
  const covers = (name: string): boolean =>
    /^[\w-][\w.-]*$/.test(name) && own.checkHost(name, { partialWildcards: false }) !== undefined;
  return {
    context,
    expiresAtMs: Date.parse(own.validTo),
    covers,
    warnings: (names) => [
      ...names
        // A client that calls an address sends no name, and always gets the cluster's certificate.
        .filter((name) => !isIP(name) && !covers(name))
        .map((name) => `the TLS certificate does not cover ${name}, so clients that call that name get the cluster's`),
      ...timeWarnings(own, 'the TLS certificate'),
      ...chain.flatMap((each) => timeWarnings(each, "a certificate of the TLS certificate's chain")),
    ],
  };
}

/** Throws for a pair that should not be deployed, and returns warnings. */
export function checkOwnCertificate(cert: string, key: string, names: string[]): string[] {
  const { expiresAtMs, warnings } = parseOwnCertificate(cert, key);
  if (expiresAtMs < Date.now()) {
    throw new WeftError(
      'invalid',
      `the TLS certificate expired at ${new Date(expiresAtMs).toISOString()}: get a new one`,
    );
  }
  return warnings(names);
}
