// The gateway's ports, and which certificate they show to whom. This can run on any thread.
import { createServer, type SecureContextOptions, type TLSSocket, type TlsOptions } from 'node:tls';
import type { Credential } from '../runtime/certificates.js';
import { listen } from '../runtime/listen.js';
import { parseOwnCertificate } from '../runtime/own-certificate.js';
import { assemble, type Running } from '../runtime/teardown.js';

/** So that a WebSocket whose caller has vanished gives up its slot. */
const KEEPALIVE_MS = 30_000;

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

export interface TlsSettings {
  addresses: readonly string[];
  port: number;
  handshakeMs: number;
  cluster: Credential;
  /** The operator's, for clients that ask for a name which it covers. */
  own: Credential | undefined;
}

export interface TlsListeners extends Running {
  renew(cluster: Credential): void;
}

function ownCertificateOptions({ cert, key }: Credential): TlsOptions {
  const { covers, context } = parseOwnCertificate(cert, key);
  return { SNICallback: (name, done) => done(null, covers(name) ? context : undefined) };
}

export function listenTls(settings: TlsSettings, take: (socket: TLSSocket) => void): Promise<TlsListeners> {
  const options: TlsOptions = {
    ...clusterCertificateOptions(settings.cluster),
    ...(settings.own && ownCertificateOptions(settings.own)),
    // In this order only a client that offers nothing else, as gRPC's do, gets HTTP/2.
    ALPNProtocols: ['http/1.1', 'h2'],
    handshakeTimeout: settings.handshakeMs,
    noDelay: true,
    keepAlive: true,
    keepAliveInitialDelay: KEEPALIVE_MS,
  };
  return assemble(async (teardown) => {
    const servers = settings.addresses.map((address) => ({ address, server: createServer(options, take) }));
    for (const { address, server } of servers) {
      server.on('tlsClientError', (_, socket) => socket.destroy());
      teardown.add(await listen(server, 'the gateway', { address, port: settings.port }));
    }
    return {
      renew(cluster: Credential): void {
        for (const { server } of servers) server.setSecureContext(clusterCertificateOptions(cluster));
      },
    };
  });
}
