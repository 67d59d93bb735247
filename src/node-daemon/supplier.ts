import type { Client } from '@grpc/grpc-js';
import type { Transport } from '../client/transport.js';
import { WeftError } from '../resources/errors.js';
import type { Supplies } from '../resources/guest.js';
import type { WellKnown } from '../resources/messages.js';
import { archiveMethod, type Chunk, suppliesMethod } from '../rpc/contract.js';
import { detailsOf, isRefusal } from '../rpc/streams.js';
import { dialRpc } from '../rpc/transport.js';
import type { MutualTls } from '../runtime/pki.js';

const ANSWER_TIMEOUT_MS = 5000;

/** Asks any agent for what a boot needs. An error with the code `invalid` will not pass. */
export class Supplier {
  /** `tls` is undefined until this host has joined. */
  constructor(
    private readonly transport: Transport,
    private readonly tls: () => MutualTls | undefined,
  ) {}

  /** `weights` asks for the list of the instance's weights too. */
  async supplies(instance: string, signal: AbortSignal, weights = false): Promise<Supplies> {
    const { client, explain } = await this.#dial(signal);
    const { path, requestSerialize, responseDeserialize } = suppliesMethod;
    return new Promise<Supplies>((resolve, reject) => {
      const deadline = Date.now() + ANSWER_TIMEOUT_MS;
      client.makeUnaryRequest(
        path,
        requestSerialize,
        responseDeserialize,
        { instance, weights },
        { deadline },
        (error, answer) => (answer ? resolve(answer) : reject(explain(error))),
      );
    }).finally(() => client.close());
  }

  async *archive(instance: string, blob: string, signal: AbortSignal): AsyncGenerator<Uint8Array> {
    const { client, explain } = await this.#dial(signal);
    const { path, requestSerialize, responseDeserialize } = archiveMethod;
    const call = client.makeServerStreamRequest(path, requestSerialize, responseDeserialize, { instance, blob });
    const cancel = (): void => call.cancel();
    const chunks: AsyncIterable<Chunk> = call.on('error', () => {});
    signal.addEventListener('abort', cancel);
    try {
      for await (const { data } of chunks) yield data;
    } catch (error) {
      throw explain(error);
    } finally {
      signal.removeEventListener('abort', cancel);
      cancel();
      client.close();
    }
  }

  async #dial(signal: AbortSignal): Promise<{ client: Client; explain(error: unknown): WeftError }> {
    const { text, target } = await this.transport.send({ method: 'GET', path: '/.well-known/weft', signal });
    const { nodePort: port }: WellKnown = JSON.parse(text);
    const tls = this.tls();
    if (!tls) throw new WeftError('unavailable', 'this host has not joined yet');
    const explain = (error: unknown): WeftError => {
      if (isRefusal(error)) return new WeftError('invalid', detailsOf(error));
      this.transport.discovery.failed(target);
      return new WeftError('unavailable', detailsOf(error));
    };
    return { client: dialRpc({ ...target, port }, tls, { name: target.name }), explain };
  }
}
