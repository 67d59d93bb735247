import { connect, type NatsConnection } from '@nats-io/transport-node';
import { hostPort } from '../resources/addressing.js';
import type { Endpoint } from '../runtime/listen.js';
import type { MutualTls } from '../runtime/pki.js';
import type { Running } from '../runtime/teardown.js';
import { Room } from './room.js';

export const MAKE_STREAM_MS = 20_000;

/** A connection to the first of `servers` that answers, made when it is needed. Nothing else waits for NATS. */
export class Nats implements Running {
  readonly room: Room;
  #connection: Promise<NatsConnection> | undefined;
  #stopped = false;

  constructor(
    readonly servers: readonly Endpoint[],
    /** `servername` is in every appliance's certificate. `cert` is read for each connection. */
    private readonly tls: MutualTls & { servername: string },
    storageBytes = Number.POSITIVE_INFINITY,
    /**
     * True for one agent only. NATS 2.9 takes two requests for one stream that come together as two streams, and after a
     * restart both have a leader. So that agent also sends one request at a time, and waits long for its answer.
     */
    readonly makesStreams = true,
  ) {
    this.room = new Room(() => this.connection(), storageBytes);
  }

  connection(): Promise<NatsConnection> {
    if (this.#stopped) return Promise.reject(new Error('the appliance is stopping'));
    if (this.#connection) return this.#connection;
    const { ca, cert, key, servername } = this.tls;
    const tls = { ca, cert, key, servername };
    const connection = connect({
      servers: this.servers.map(({ address, port }) => hostPort(address, port)),
      tls,
      noRandomize: true,
      ignoreClusterUpdates: true,
      // Its own reconnection would hold calls in a buffer. This way they fail at once, and the next one connects anew.
      reconnect: false,
      timeout: 2000,
      pingInterval: 2000,
      // Otherwise each request takes a stack trace.
      noAsyncTraces: true,
    });
    const forget = (): void => {
      this.#connection = undefined;
    };
    this.#connection = connection;
    connection.then((open) => open.closed()).then(forget, forget);
    return connection;
  }

  async stop(): Promise<void> {
    this.#stopped = true;
    await this.#connection?.then((open) => open.close()).catch(() => {});
  }
}
