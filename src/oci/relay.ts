import { randomBytes } from 'node:crypto';
import { createServer, type IncomingMessage, type ServerResponse } from 'node:http';
import { pipeline } from 'node:stream/promises';
import type { WeftError } from '../resources/errors.js';
import type { RegistryReference } from '../resources/image-reference.js';
import type { RegistryAccess } from '../resources/image-source.js';
import { listen } from '../runtime/listen.js';
import type { Outbound } from '../runtime/outbound.js';
import type { Running } from '../runtime/teardown.js';
import { digestOf, OCI_MANIFEST } from './manifests.js';
import { connectionError, parseChallenge, refusalError } from './registry-answers.js';
import { Upstream } from './upstream.js';

const RESPONSE_HEADERS = ['content-type', 'content-length', 'content-range'];
const MAX_ERROR_BYTES = 16_384;

/**
 * Stands between skopeo and one repository. Go uses no proxy for loopback, so a proxy could not guard it:
 * skopeo is told that this is the registry, and is never shown another address.
 */
export class Relay {
  /** ADDRESS:PORT, once started. */
  host = '';
  /** What skopeo signs in with. It is swapped for the real credentials here, so they reach no file. */
  readonly standIn = Buffer.from(`weft:${randomBytes(16).toString('hex')}`).toString('base64');
  /** Why the last request failed, which says more than skopeo can. */
  failure: WeftError | undefined;
  /** Called with the size of each piece that comes in. It may throw a WeftError to refuse it. */
  onBytes: (count: number, isBlob: boolean) => void = () => {};
  readonly #reference: RegistryReference;
  readonly #credentials: RegistryAccess['credentials'];
  readonly #upstream: Upstream;
  #listener: Running | undefined;
  #tokenService: { realm: URL; service: string | undefined } | undefined;
  #offered: { path: string; manifest: string } | undefined;

  constructor(reference: RegistryReference, access: RegistryAccess, outbound: Outbound) {
    this.#reference = reference;
    this.#credentials = access.credentials;
    this.#upstream = new Upstream(reference.host, access.allowed, outbound);
  }

  async start(): Promise<void> {
    const server = createServer((request, response) => void this.#serve(request, response));
    server.maxConnections = 64;
    this.#listener = await listen(server, 'the registry relay', { address: '127.0.0.1', port: 0 });
    const address = server.address();
    if (address && typeof address === 'object') this.host = `127.0.0.1:${address.port}`;
  }

  /** Serves `manifest` as if the registry had it, and gives its digest. */
  offer(manifest: string): string {
    const digest = digestOf(manifest);
    this.#offered = { path: `/v2/${this.#reference.repository}/manifests/${digest}`, manifest };
    return digest;
  }

  async stop(): Promise<void> {
    await this.#listener?.stop();
    await this.#upstream.stop();
  }

  async #serve(request: IncomingMessage, response: ServerResponse): Promise<void> {
    const gone = new AbortController();
    response.once('close', () => gone.abort());
    const fail = (error: unknown): void => {
      // When one download fails skopeo drops the others, and they must not hide the cause.
      if (!gone.signal.aborted) this.failure = connectionError(this.#reference.host, error);
    };
    try {
      await this.#forward(request, response, gone.signal, fail);
    } catch (error) {
      fail(error);
      if (response.headersSent) response.destroy();
      else response.writeHead(400).end();
    }
  }

  async #forward(
    request: IncomingMessage,
    response: ServerResponse,
    signal: AbortSignal,
    fail: (error: unknown) => void,
  ): Promise<void> {
    const { method, url: path = '' } = request;
    if (this.#offered?.path === path) {
      response.writeHead(200, { 'content-type': OCI_MANIFEST }).end(this.#offered.manifest);
      return;
    }
    const url = this.#targetOf(path);
    if (!url || (method !== 'GET' && method !== 'HEAD')) {
      response.writeHead(404).end();
      return;
    }
    const headers = this.#headersFor(request);
    const answer = await this.#upstream.fetch({ url, method, headers, signal });
    const { statusCode: status, body } = answer;

    if (status !== 200 && status !== 206) {
      const challenged = status === 401 && path.startsWith('/v2/') && answer.url.origin === url.origin;
      if (challenged) this.#challenge(response, String(answer.headers['www-authenticate']));
      const text = await beginningOf(body);
      // The first request is meant to be refused: that is how a client learns where to sign in.
      if (!(challenged && path === '/v2/')) fail(this.#refusal(status, text, headers.authorization));
      // skopeo would wait and retry after a 429 or a 5xx. That is left to the caller.
      response.writeHead(status === 401 ? 401 : 400).end();
      return;
    }

    for (const name of RESPONSE_HEADERS) {
      const value = answer.headers[name];
      if (typeof value === 'string') response.setHeader(name, value);
    }
    response.writeHead(status);
    const isBlob = path.includes('/blobs/sha256:');
    const { onBytes } = this;
    await pipeline(async function* () {
      try {
        for await (const chunk of body) {
          onBytes(chunk.length, isBlob);
          yield chunk;
        }
      } catch (error) {
        fail(error);
        throw error;
      }
    }, response);
  }

  #targetOf(path: string): URL | undefined {
    const { repository } = this.#reference;
    if (path.startsWith('/token?') && this.#tokenService) {
      const { realm, service } = this.#tokenService;
      const url = new URL(realm);
      if (service) url.searchParams.set('service', service);
      if (this.#credentials) url.searchParams.set('account', this.#credentials.username);
      url.searchParams.set('scope', `repository:${repository}:pull`);
      return url;
    }
    const prefix = `/v2/${repository}/`;
    const inRepository = path.startsWith(prefix) && /^(manifests|blobs)\/\w[\w.:-]*$/.test(path.slice(prefix.length));
    return path === '/v2/' || inRepository ? new URL(path, this.#upstream.base) : undefined;
  }

  #headersFor({ headers: { accept, range, authorization } }: IncomingMessage): Record<string, string> {
    const headers: Record<string, string> = {
      'user-agent': 'weft',
      ...(accept && { accept }),
      ...(range && { range }),
    };
    if (authorization?.startsWith('Bearer ')) headers.authorization = authorization;
    if (authorization === `Basic ${this.standIn}` && this.#credentials) {
      const { username, password } = this.#credentials;
      headers.authorization = `Basic ${Buffer.from(`${username}:${password}`).toString('base64')}`;
    }
    return headers;
  }

  #challenge(response: ServerResponse, header: string): void {
    const challenge = parseChallenge(header);
    if (challenge?.scheme === 'basic') response.setHeader('www-authenticate', 'Basic realm="registry"');
    if (challenge?.scheme !== 'bearer') return;
    this.#tokenService = challenge;
    response.setHeader('www-authenticate', `Bearer realm="http://${this.host}/token",service="registry"`);
  }

  #refusal(status: number, body: string, authorization = ''): WeftError {
    const { host, repository } = this.#reference;
    const secrets = [authorization.replace(/^\w+ /, ''), this.#credentials?.password ?? ''];
    return refusalError({ image: `${host}/${repository}`, status, body, secrets, hadCredentials: !!this.#credentials });
  }
}

async function beginningOf(body: AsyncIterable<Buffer>): Promise<string> {
  let bytes = Buffer.alloc(0);
  for await (const chunk of body) {
    bytes = Buffer.concat([bytes, chunk]);
    if (bytes.length > MAX_ERROR_BYTES) break;
  }
  return bytes.toString();
}
