// Takes an answer from the agent that runs a stored call to the gateway that holds its caller.

import { PassThrough, type Readable, type Writable } from 'node:stream';
import { z } from 'zod';
import { type CallKey, type CallRecord, callName } from '../jetstream/call-store.js';
import { WeftError } from '../resources/errors.js';
import { type AnswerHead, answerHeadSchema } from '../rpc/worker-contract.js';
import type { Answer } from './paths.js';
import { STORED_ROUTES, type StoredMeans } from './stored-means.js';

const OFFER_MS = 5000;
const WATCH_MS = 500;
/** On top of the time after which a peer counts as unheard. */
const UNHEARD_MS = 2000;

const offerSchema = z.object({ call: z.string(), dc: z.string(), token: z.string(), head: answerHeadSchema });
const replySchema = z.object({ taken: z.boolean() });
const fetchSchema = z.object({ token: z.string() });

/** Gives false if it no longer waits. */
type Recipient = (answer: Answer) => boolean;

/** A caller who joins a call must not use up an answer that would then not be kept. */
function addressOf(key: CallKey, keep: boolean): string {
  return `${callName(key)}.${keep}`;
}

function quietPipe(): PassThrough {
  return new PassThrough().on('error', () => {});
}

export class AnswerRelay {
  /** By call. */
  readonly #recipients = new Map<string, Recipient>();
  /** By token, while the offer is open. */
  readonly #offered = new Map<string, Readable>();

  constructor(private readonly means: StoredMeans) {}

  /** Returns the way to stop waiting. Of several callers of one call, the first gets the answer as it streams. */
  expect(key: CallKey, keep: boolean, recipient: Recipient): () => void {
    const call = addressOf(key, keep);
    if (!this.#recipients.has(call)) this.#recipients.set(call, recipient);
    return () => this.#recipients.get(call) === recipient && this.#recipients.delete(call);
  }

  /** Where to write the body, or undefined if no caller takes it. It is destroyed if the caller goes. */
  async offer({ entry, gateway, keep }: CallRecord, token: string, head: AnswerHead): Promise<Writable | undefined> {
    const { config, peers, view, signal } = this.means;
    const call = addressOf(entry, keep);
    const body = quietPipe();
    if (gateway === config.dc) return this.#recipients.get(call)?.({ ...head, body }) ? body : undefined;
    if (!peers.healthOf(gateway)) return undefined;
    this.#offered.set(token, body);
    const taken = await peers
      .ask(gateway, STORED_ROUTES.offer, { call, dc: config.dc, token, head }, OFFER_MS * view.slowness, signal)
      .then((reply) => replySchema.parse(reply).taken)
      .catch(() => false);
    this.#offered.delete(token);
    if (taken) return this.#whileHeard(gateway, body);
    body.destroy(new Error('nobody waits for the answer'));
    return undefined;
  }

  readonly handlers = {
    [STORED_ROUTES.offer]: async (question: unknown): Promise<object> => {
      const { peers, view } = this.means;
      const { call, dc, token, head } = offerSchema.parse(question);
      if (!this.#recipients.has(call)) return { taken: false };
      const source = await peers.open(dc, STORED_ROUTES.answer, { token }, OFFER_MS * view.slowness);
      const body = this.#whileHeard(dc, quietPipe());
      source.on('error', () => body.destroy(brokeOff(dc))).pipe(body);
      body.once('close', () => source.destroy());
      const taken = this.#recipients.get(call)?.({ ...head, body }) ?? false;
      if (!taken) body.destroy();
      return { taken };
    },
    [STORED_ROUTES.answer]: async (question: unknown): Promise<Readable> => {
      const { token } = fetchSchema.parse(question);
      const body = this.#offered.get(token);
      if (!body) throw new Error('that answer is no longer on offer');
      this.#offered.delete(token);
      return body;
    },
  };

  /** An answer may be silent for long, so only the probes show that the other end is frozen or cut off. */
  #whileHeard(dc: string, body: PassThrough): PassThrough {
    const { peers, view } = this.means;
    if (body.destroyed) return body;
    let misses = 0;
    const timer = setInterval(() => {
      misses = peers.healthOf(dc) ? 0 : misses + 1;
      if (misses * WATCH_MS > UNHEARD_MS * view.slowness) body.destroy(brokeOff(dc));
    }, WATCH_MS).unref();
    const stop = (): void => clearInterval(timer);
    return body.once('close', stop).once('finish', stop);
  }
}

function brokeOff(dc: string): WeftError {
  return new WeftError('function_failed', `the answer broke off on its way through DC ${dc}`);
}
