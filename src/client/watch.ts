import { setTimeout as delay } from 'node:timers/promises';
import { createParser } from 'eventsource-parser';
import { codeOf } from '../resources/errors.js';
import type { Request, Transport } from './transport.js';

export interface WatchEvent<Item> {
  type: 'put' | 'delete';
  /** For a delete, the record as it last was. */
  record: Item;
  /** Give it as `after` to resume from here. */
  id: string;
}

/** Gateways send a keepalive every 2 s. */
const SILENCE_MS = 5000;

/** Follows a collection from gateway to gateway, without a gap or a repeat, until `request.signal` aborts. */
export async function* watchEvents<Item>(
  transport: Transport,
  request: Request,
  after: string | undefined,
): AsyncGenerator<WatchEvent<Item>> {
  const { signal } = request;
  let position = after;
  for (let opened = false; !signal?.aborted; await delay(100)) {
    const answer = await transport
      .send({ ...request, headers: { 'last-event-id': position }, streamSilenceMs: SILENCE_MS })
      .catch((error) => {
        if (!signal?.aborted && !(opened && codeOf(error) === 'unavailable')) throw error;
      });
    if (!answer) continue;
    opened = true;
    const events: WatchEvent<Item>[] = [];
    const parser = createParser({
      onEvent: ({ event: type, id = '', data }) => {
        position = id;
        if (type === 'put' || type === 'delete') events.push({ type, id, record: JSON.parse(data) });
      },
      onComment: (comment) => {
        position = /^keepalive (\d+)$/.exec(comment)?.[1] ?? position;
      },
    });
    const decoder = new TextDecoder();
    // A view that has lost the quorum has no news. Look for a better gateway again soon.
    const retry = answer.header('weft-stale') ? setTimeout(() => answer.body.destroy(), 2000) : undefined;
    try {
      for await (const chunk of answer.body) {
        parser.feed(decoder.decode(chunk, { stream: true }));
        yield* events.splice(0);
      }
    } catch {
      if (!signal?.aborted) transport.discovery.failed(answer.target);
    } finally {
      clearTimeout(retry);
    }
  }
}
