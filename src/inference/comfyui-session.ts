// HTTP to ComfyUI, one request after the other on one link.

import { Socket } from 'node:net';
import { Client, type Dispatcher } from 'undici';
import { WeftError } from '../resources/errors.js';
import { formatSize, MiB } from '../resources/quantity.js';
import { jsonOf } from '../serving/json-source.js';
import { engineFault } from './comfyui-reports.js';
import type { EngineLink } from './model-call.js';

const MOST_JSON_BYTES = 4 * MiB;
const DAY_MS = 86_400_000;

/** Nothing here takes a signal: to abort one request would cost the link, which is needed to cancel the job. `close` ends every wait. */
export class ComfyUiSession {
  readonly #link: EngineLink;
  readonly #client: Client;

  constructor(link: EngineLink) {
    this.#link = link;
    const { socket } = link;
    socket.on('error', () => {});
    let used = false;
    this.#client = new Client('http://localhost', {
      connect: (_, done) => {
        const usable = !used && socket instanceof Socket && !socket.destroyed;
        used = true;
        queueMicrotask(() => (usable ? done(null, socket) : done(new Error('the link is closed'), null)));
      },
      headersTimeout: 0,
      bodyTimeout: 0,
      keepAliveTimeout: DAY_MS,
    });
  }

  async #send(method: string, path: string, json?: object): Promise<Dispatcher.ResponseData> {
    const headers = { authorization: this.#link.authorization, ...(json && { 'content-type': 'application/json' }) };
    const body = json ? JSON.stringify(json) : null;
    const answer = await this.#client.request({ method, path, headers, body, reset: false }).catch(() => {
      throw engineFault('broke the connection off');
    });
    answer.body.on('error', () => {});
    if (answer.statusCode === 401) throw engineFault("refused the replica's key");
    return answer;
  }

  async *#bounded({ body }: Dispatcher.ResponseData, most: number): AsyncGenerator<Buffer> {
    let bytes = 0;
    try {
      for await (const chunk of body) {
        bytes += chunk.length;
        if (bytes > most) throw engineFault(`sent an answer of more than ${formatSize(most)}`);
        yield chunk;
      }
    } catch (error) {
      throw error instanceof WeftError ? error : engineFault('broke its answer off');
    }
  }

  /** `body` is undefined if it is no JSON. */
  async exchange(method: string, path: string, json?: object): Promise<{ status: number; body: unknown }> {
    const answer = await this.#send(method, path, json);
    const chunks: Buffer[] = [];
    for await (const chunk of this.#bounded(answer, MOST_JSON_BYTES)) chunks.push(chunk);
    // Parts of it go into errors.
    const text = Buffer.concat(chunks)
      .toString()
      .replaceAll(this.#link.authorization.replace(/^Bearer /, ''), '…');
    return { status: answer.statusCode, body: jsonOf(text) };
  }

  /** Undefined if there is no such file. */
  async sizeOf(path: string): Promise<number | undefined> {
    const { statusCode, headers, body } = await this.#send('HEAD', path);
    await body.dump();
    return statusCode === 200 ? Number(headers['content-length'] ?? 0) : undefined;
  }

  async *download(path: string, mostBytes: number): AsyncGenerator<Buffer> {
    const answer = await this.#send('GET', path);
    if (answer.statusCode !== 200) throw engineFault(`answered ${answer.statusCode} for an image`);
    yield* this.#bounded(answer, mostBytes);
  }

  close(): void {
    this.#client.destroy().catch(() => {});
    this.#link.socket.destroy();
  }
}
