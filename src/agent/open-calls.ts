import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { ServerResponse } from 'node:http';
import type { Running } from '../runtime/teardown.js';

const CHANNEL = 'http.server.request.start';

/** The HTTP calls that this process is answering on some ports. */
export class OpenCalls implements Running {
  readonly #open = new Set<ServerResponse>();
  #closing = false;

  constructor(private readonly ports: readonly number[]) {
    subscribe(CHANNEL, this.#onCall);
  }

  /** Streams do not count once they have begun: a watch never ends, and its client resumes it elsewhere. */
  get idle(): boolean {
    return [...this.#open].every(({ headersSent, writableEnded }) => headersSent && !writableEnded);
  }

  /** From now on each answer ends its connection, so that a client that keeps connections asks DNS again. */
  closeConnections(): void {
    this.#closing = true;
  }

  async stop(): Promise<void> {
    unsubscribe(CHANNEL, this.#onCall);
  }

  readonly #onCall = (message: unknown): void => {
    const response = typeof message === 'object' && message !== null && 'response' in message && message.response;
    if (!(response instanceof ServerResponse) || !this.#isOurs(response)) return;
    if (this.#closing) response.shouldKeepAlive = false;
    this.#open.add(response);
    response.once('close', () => this.#open.delete(response));
  };

  #isOurs({ req: { socket } }: ServerResponse): boolean {
    return this.ports.includes(socket.localPort ?? 0);
  }
}
