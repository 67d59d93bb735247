import type { LookupFunction } from 'node:net';
import { createSecureContext, rootCertificates, type SecureContext } from 'node:tls';
import { buildConnector } from 'undici';
import { DEFAULT_ZONE } from '../resources/addressing.js';
import type { Proxy as ProxyConfig } from '../resources/outbound.js';
import { readRequired } from './files.js';
import { certificatesIn } from './pem.js';
import { HttpProxy } from './proxy.js';

const CONNECT_MS = 10_000;

interface ConnectorOptions {
  /** One more CA to trust, in PEM. */
  ca?: string | undefined;
  /** Resolves the name for a direct connection. */
  lookup?: LookupFunction;
  /** May throw, to keep a name or an address from the proxy. */
  beforeProxy?(host: string): Promise<void>;
}

function trusting(cas: readonly string[]): SecureContext | undefined {
  return cas.length > 0 ? createSecureContext({ ca: [...rootCertificates, ...cas] }) : undefined;
}

/** The way to what is outside the cluster: whom to trust, and through which proxy. */
export class Outbound {
  /** Made once, as reading Node's own CAs takes tens of milliseconds. Undefined if those are all. */
  readonly secureContext: SecureContext | undefined;

  constructor(
    private readonly extraCas: readonly string[] = [],
    private readonly proxy?: HttpProxy,
  ) {
    this.secureContext = trusting(extraCas);
  }

  static async read({
    trustedCaFile,
    proxy,
    zone = DEFAULT_ZONE,
  }: {
    trustedCaFile?: string | undefined;
    proxy?: ProxyConfig | undefined;
    zone?: string | undefined;
  }): Promise<Outbound> {
    const cas = trustedCaFile ? certificatesIn(await readRequired(trustedCaFile, 'trustedCaFile'), trustedCaFile) : [];
    return new Outbound(cas.map(String), proxy && new HttpProxy({ ...proxy, except: [...proxy.except, zone] }));
  }

  /** For the `connect` option of undici. */
  connector({ ca, lookup, beforeProxy }: ConnectorOptions = {}): buildConnector.connector {
    const secureContext = ca ? trusting([...this.extraCas, ca]) : this.secureContext;
    const connect = buildConnector({ timeout: CONNECT_MS, secureContext, lookup });
    const { proxy } = this;
    return (options, done) => {
      const { hostname, protocol } = options;
      const port = Number(options.port) || (protocol === 'https:' ? 443 : 80);
      if (!proxy?.carries(hostname, port)) return connect(options, done);
      const throughProxy = async (): Promise<void> => {
        await beforeProxy?.(hostname);
        const socket = await proxy.tunnel(hostname, port, this.secureContext, CONNECT_MS);
        if (protocol === 'https:') connect({ ...options, httpSocket: socket }, done);
        else done(null, socket);
      };
      throughProxy().catch((error) => done(error, null));
    };
  }
}
