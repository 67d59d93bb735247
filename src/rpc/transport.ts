import { createServer, isIP } from 'node:net';
import { checkServerIdentity, type PeerCertificate } from 'node:tls';
import { Client, credentials, Server, ServerCredentials, type ServerDuplexStream } from '@grpc/grpc-js';
import { hostPort } from '../resources/addressing.js';
import { MiB } from '../resources/quantity.js';
import { keyHashOfDer } from '../runtime/certificates.js';
import { type Endpoint, listen } from '../runtime/listen.js';
import type { MutualTls } from '../runtime/pki.js';
import type { Running } from '../runtime/teardown.js';

const channelOptions = {
  'grpc.max_receive_message_length': 256 * MiB,
  'grpc.enable_http_proxy': 0,
  'grpc.enable_channelz': 0,
};

/** grpc-js's own credentials hold one certificate for good. */
class RenewableCredentials extends ServerCredentials {
  constructor(private readonly tls: MutualTls) {
    super({ requestCert: true, rejectUnauthorized: true });
    this.reload();
  }

  reload(): void {
    const { ca, cert, key } = this.tls;
    this.updateSecureContextOptions({ ca, cert, key });
  }

  override _equals(other: ServerCredentials): boolean {
    return other === this;
  }
}

/** Serves gRPC to clients whose certificate is from `tls.ca`. A renewal leaves open connections alone. */
export async function serveRpc(
  what: string,
  endpoint: Endpoint,
  tls: MutualTls,
  addServices: (server: Server) => void,
): Promise<Running> {
  const server = new Server({
    ...channelOptions,
    'grpc.keepalive_time_ms': 30_000,
    'grpc.max_connection_idle_ms': 60_000,
  });
  addServices(server);
  const secure = new RenewableCredentials(tls);
  // The sockets are kept here: without channelz, grpc-js's shutdown leaves their connections open and served.
  const { injectConnection } = server.createConnectionInjector(secure);
  const listener = await listen(createServer({ noDelay: true }, injectConnection), what, endpoint);
  const stopListening = tls.renewed?.listen(() => secure.reload());
  // It may have been renewed while the port was being bound.
  secure.reload();
  return {
    stop: async () => {
      stopListening?.();
      server.forceShutdown();
      await listener.stop();
    },
  };
}

export function checkPeer(
  certificate: PeerCertificate,
  { name, keyHash }: { name: string; keyHash: string | undefined },
): Error | undefined {
  return keyHash && keyHashOfDer(certificate.raw) !== keyHash
    ? new Error('its key is not the one that joined')
    : checkServerIdentity(name, certificate);
}

/** A connection to a server whose certificate is from `tls.ca`, bears `name`, and holds `keyHash` if one is given. */
export function dialRpc(
  endpoint: Endpoint,
  tls: MutualTls,
  { name, keyHash }: { name: string; keyHash?: string },
): Client {
  const secure = credentials.createSsl(Buffer.from(tls.ca), Buffer.from(tls.key), Buffer.from(tls.cert), {
    checkServerIdentity: (_, certificate) => checkPeer(certificate, { name, keyHash }),
  });
  return new Client(hostPort(endpoint.address, endpoint.port), secure, {
    ...channelOptions,
    // This is sent as the SNI name, which must not be an address. The certificate is checked against `name` all the same.
    'grpc.ssl_target_name_override': isIP(name) ? 'weft' : name,
    'grpc.use_local_subchannel_pool': 1,
    'grpc.keepalive_time_ms': 10_000,
    'grpc.keepalive_timeout_ms': 10_000,
  });
}

/** Who the client's certificate says that it is. */
export function callerOf(
  call: Pick<ServerDuplexStream<unknown, unknown>, 'getAuthContext'>,
): { name: string; keyHash: string } | undefined {
  const certificate = call.getAuthContext()?.sslPeerCertificate;
  return certificate && { name: String(certificate.subject.CN), keyHash: keyHashOfDer(certificate.raw) };
}
