import { text as readText } from 'node:stream/consumers';
import { invalidField, messageOf, quote, WeftError } from '../resources/errors.js';
import { type FunctionRecord, functionKind } from '../resources/function.js';
import { Collection, segment, type WriteOptions } from './collection.js';
import { type LogOptions, readLogs } from './logs.js';
import type { CallOptions, Transport } from './transport.js';

export interface InvokeOptions extends CallOptions {
  /** Default: POST with a body, else GET. */
  method?: string | undefined;
  /** With the query. Default: `/`. */
  path?: string | undefined;
  headers?: Record<string, string | string[]> | undefined;
  /** Once a stream has begun to be read, the call cannot move to another DC. */
  body?: string | Uint8Array | AsyncIterable<Uint8Array> | undefined;
}

/** What the function answered, with whatever status. Read the body, once, or abort the call. */
export interface FunctionAnswer {
  status: number;
  /** By name, in lower case. */
  headers: Record<string, string | string[] | undefined>;
  /** As it arrives. It throws if the answer breaks off. */
  body: AsyncIterable<Uint8Array>;
  text(): Promise<string>;
}

function checkedPath(path: string): string {
  const encoded = Buffer.from(path)
    .toString()
    .replace(/[^!-~]+|#/g, encodeURIComponent);
  // With these the call, and the caller's token, could end up at another route.
  if (/(^|[/\\])(\.|%2e){1,2}([/\\]|$)/i.test(encoded.split('?')[0] ?? ''))
    throw invalidField('path', `${quote(path)} must not have "." or ".." as a part`);
  return encoded.startsWith('/') ? encoded : `/${encoded}`;
}

export class Functions extends Collection<typeof functionKind> {
  constructor(
    transport: Transport,
    private readonly project: string,
  ) {
    super(transport, functionKind, project);
  }

  /** Makes an earlier version's spec the current one. `to` is its number. Default: the one that served before. */
  async rollback(name: string, options: WriteOptions & { to?: number | undefined } = {}): Promise<FunctionRecord> {
    return this.write('POST', `${this.pathOf(name)}/rollback`, { to: options.to }, options);
  }

  /** The replicas' consoles. The bytes are a tenant's: do not hand them to a terminal as they are. */
  async *logs(
    name: string,
    { follow, tail, replica, signal }: LogOptions & { replica?: string | undefined } = {},
  ): AsyncGenerator<Uint8Array> {
    yield* readLogs(this.transport, { path: `${this.pathOf(name)}/logs`, query: { follow, tail, replica }, signal });
  }

  /** Where other programs can call it. */
  async url(name: string): Promise<string> {
    return (await this.transport.discovery.origin()) + this.#invocationPath(name, '/');
  }

  /**
   * Waits for as long as the function takes to start and to answer, or until `signal` aborts. Only Weft's own errors
   * are thrown. `maybe_applied` says that the connection broke, and the call may have run.
   */
  async invoke(
    name: string,
    { body, method, path = '/', headers = {}, signal }: InvokeOptions = {},
  ): Promise<FunctionAnswer> {
    if (Object.keys(headers).some((header) => header.toLowerCase() === 'authorization'))
      throw invalidField('headers', "Authorization carries the caller's own token, and never reaches the function");
    const response = await this.transport.deliver({
      method: method?.toUpperCase() ?? (body === undefined ? 'GET' : 'POST'),
      path: this.#invocationPath(name, path),
      headers,
      body,
      signal,
    });
    // It may break off before anyone reads it. Reading it then still throws.
    response.body.on('error', () => {});
    async function* chunks(): AsyncGenerator<Uint8Array> {
      try {
        yield* response.body;
      } catch (error) {
        signal?.throwIfAborted();
        throw new WeftError('function_failed', `the answer broke off: ${messageOf(error)}`);
      }
    }
    const answer = chunks();
    return { status: response.statusCode, headers: response.headers, body: answer, text: () => readText(answer) };
  }

  #invocationPath(name: string, path: string): string {
    return `/fn/${this.project}/${segment('name', name)}${checkedPath(path)}`;
  }
}
