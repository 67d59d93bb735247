import 'reflect-metadata';
import {
  createPrivateKey,
  createPublicKey,
  generateKeyPairSync,
  randomBytes,
  webcrypto,
  X509Certificate,
} from 'node:crypto';
import { isIP } from 'node:net';
import * as x509 from '@peculiar/x509';
import { sha256 } from './secrets.js';

/** A certificate and its private key, in PEM. */
export interface Credential {
  cert: string;
  key: string;
}

const ALGORITHM = { name: 'ECDSA', namedCurve: 'P-256', hash: 'SHA-256' };
const DAY_MS = 86_400_000;
/** Clients and hosts pin a CA, so it must outlast the cluster. */
const AUTHORITY_LIFETIME_MS = 30 * 365 * DAY_MS;

export function createKey(): string {
  return generateKeyPairSync('ec', { namedCurve: 'P-256' })
    .privateKey.export({ type: 'pkcs8', format: 'pem' })
    .toString();
}

/** The public half, in PEM, of a private key, a public key or a certificate. */
export function publicKeyOf(pem: string): string {
  return createPublicKey(pem).export({ type: 'spki', format: 'pem' }).toString();
}

export function keyHashOf(pem: string): string {
  return sha256(publicKeyOf(pem));
}

/** The same, for a certificate in DER. Each parse of a key takes a millisecond, so it makes only one. */
export function keyHashOfDer(certificate: Buffer): string {
  return sha256(new X509Certificate(certificate).publicKey.export({ type: 'spki', format: 'pem' }).toString());
}

export function isP256Key(pem: string): boolean {
  try {
    return createPublicKey(pem).asymmetricKeyDetails?.namedCurve === 'prime256v1';
  } catch {
    return false;
  }
}

async function sign(
  name: string,
  publicPem: string,
  signer: { key: string; cert?: string },
  lifetimeMs: number,
  extensions: x509.Extension[],
) {
  const publicKey = new x509.PublicKey(publicPem);
  const der = createPrivateKey(signer.key).export({ type: 'pkcs8', format: 'der' });
  const subject = [{ CN: [name] }];
  const certificate = await x509.X509CertificateGenerator.create({
    serialNumber: `01${randomBytes(15).toString('hex')}`,
    subject,
    issuer: signer.cert ? new x509.X509Certificate(signer.cert).subjectName : subject,
    // Back-dated, for a peer whose clock is behind.
    notBefore: new Date(Date.now() - DAY_MS),
    notAfter: new Date(Date.now() + lifetimeMs),
    publicKey,
    signingKey: await webcrypto.subtle.importKey('pkcs8', der, ALGORITHM, false, ['sign']),
    signingAlgorithm: ALGORITHM,
    extensions: [
      ...extensions,
      await x509.SubjectKeyIdentifierExtension.create(publicKey),
      await x509.AuthorityKeyIdentifierExtension.create(new x509.PublicKey(publicKeyOf(signer.key))),
    ],
  });
  return `${certificate.toString('pem')}\n`;
}

export async function createAuthority(name: string): Promise<Credential> {
  const key = createKey();
  const cert = await sign(name, publicKeyOf(key), { key }, AUTHORITY_LIFETIME_MS, [
    new x509.BasicConstraintsExtension(true, 0, true),
    new x509.KeyUsagesExtension(x509.KeyUsageFlags.keyCertSign | x509.KeyUsageFlags.cRLSign, true),
  ]);
  return { cert, key };
}

/** A certificate for both ends of TLS. `altNames` are DNS names and addresses. */
export function issueCertificate(
  authority: Credential,
  { name, altNames, publicKey }: { name: string; altNames: readonly string[]; publicKey: string },
  lifetimeMs = 3650 * DAY_MS,
): Promise<string> {
  return sign(name, publicKeyOf(publicKey), authority, lifetimeMs, [
    new x509.BasicConstraintsExtension(false, undefined, true),
    new x509.KeyUsagesExtension(x509.KeyUsageFlags.digitalSignature, true),
    new x509.ExtendedKeyUsageExtension([x509.ExtendedKeyUsage.serverAuth, x509.ExtendedKeyUsage.clientAuth]),
    new x509.SubjectAlternativeNameExtension(altNames.map((value) => ({ type: isIP(value) ? 'ip' : 'dns', value }))),
  ]);
}

/** Whether less than a third of its life is left. Its life counts from when it was issued. */
export function needsRenewal(cert: string, nowMs = Date.now()): boolean {
  const { notBefore, notAfter } = new x509.X509Certificate(cert);
  const issuedAt = notBefore.getTime() + DAY_MS;
  return nowMs < notBefore.getTime() || nowMs > notAfter.getTime() - (notAfter.getTime() - issuedAt) / 3;
}

/** In milliseconds since 1970. */
export function expiryOf(cert: string): number {
  return new x509.X509Certificate(cert).notAfter.getTime();
}

/** Whether `issueCertificate` could have made `cert` from these. False for anything unreadable. */
export function isIssuedAs(
  cert: string,
  authorityCert: string,
  { name, altNames, publicKey }: { name: string; altNames: readonly string[]; publicKey: string },
): boolean {
  try {
    const parsed = new X509Certificate(cert);
    return (
      parsed.verify(createPublicKey(authorityCert)) &&
      publicKeyOf(cert) === publicKeyOf(publicKey) &&
      parsed.subject === `CN=${name}` &&
      parsed.subjectAltName?.split(', ').length === altNames.length &&
      altNames.every((each) => (isIP(each) ? parsed.checkIP(each) : parsed.checkHost(each)))
    );
  } catch {
    return false;
  }
}
