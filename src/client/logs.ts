import { messageOf, WeftError } from '../resources/errors.js';
import type { CallOptions, Request, Transport } from './transport.js';

export interface LogOptions extends CallOptions {
  /** Keep reading until the guest ends. */
  follow?: boolean;
  /** Start this many lines from the end. */
  tail?: number;
}

export async function* readLogs(
  transport: Transport,
  request: Pick<Request, 'path' | 'query' | 'signal'>,
): AsyncGenerator<Uint8Array> {
  const { body } = await transport.send({ ...request, method: 'GET', streamSilenceMs: 0 });
  try {
    yield* body;
  } catch (error) {
    if (!request.signal?.aborted) throw new WeftError('unavailable', `the log stream broke off: ${messageOf(error)}`);
  }
}
