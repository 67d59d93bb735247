import { messageOf, WeftError } from '../resources/errors.js';
import { type Task, taskKind } from '../resources/task.js';
import { Collection, type WriteOptions } from './collection.js';
import { type LogOptions, readLogs } from './logs.js';
import type { CallOptions, Transport } from './transport.js';

/** A gateway waits up to 30 s for the blob store. */
const STORE_SILENCE_MS = 60_000;

async function* whole(body: AsyncIterable<Uint8Array>): AsyncGenerator<Uint8Array> {
  try {
    yield* body;
  } catch (error) {
    throw new WeftError('unavailable', `the download broke off: ${messageOf(error)}`);
  }
}

export class Tasks extends Collection<typeof taskKind> {
  constructor(transport: Transport, project: string) {
    super(transport, taskKind, project);
  }

  /** A task that has finished stays as it is. */
  async cancel(name: string, options: WriteOptions = {}): Promise<Task> {
    return this.write('POST', `${this.pathOf(name)}/cancel`, {}, options);
  }

  /** The console's bytes as the guest wrote them. They are a tenant's: do not hand them to a terminal as they are. */
  async *logs(name: string, { follow, tail, signal }: LogOptions = {}): AsyncGenerator<Uint8Array> {
    yield* readLogs(this.transport, { path: `${this.pathOf(name)}/logs`, query: { follow, tail }, signal });
  }

  /** The results folder, as a tar that the guest made: unpack it with care. If `partial`, `status.results` says why. */
  async results(
    name: string,
    { signal }: CallOptions = {},
  ): Promise<{ tar: AsyncIterable<Uint8Array>; partial: boolean }> {
    const path = `${this.pathOf(name)}/results`;
    const { body, header } = await this.transport.send({
      method: 'GET',
      path,
      signal,
      streamSilenceMs: STORE_SILENCE_MS,
    });
    return { tar: whole(body), partial: header('weft-results') === 'partial' };
  }
}
