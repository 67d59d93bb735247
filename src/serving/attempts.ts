// One attempt at a stored call, from the claim to the record of how it went.

import type { Writable } from 'node:stream';
import { z } from 'zod';
import type { CallRecord, Found } from '../jetstream/call-store.js';
import { PayloadWriter } from '../jetstream/payloads.js';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import { parseSize } from '../resources/quantity.js';
import type { AnswerHead } from '../rpc/worker-contract.js';
import { randomId } from '../runtime/secrets.js';
import { Notifier, pause } from '../runtime/waiting.js';
import type { AnswerRelay } from './answer-relay.js';
import type { BufferLimits } from './buffer-limits.js';
import type { CallLedger, Ending } from './call-ledger.js';
import { STORED_ROUTES, type StoredMeans } from './stored-means.js';

const CHECK_MS = 5000;
const LAST_WORDS_MS = 3000;

export const tokensSchema = z.object({ tokens: z.array(z.string()) });

export interface Reply extends AnswerHead {
  body: AsyncIterable<Uint8Array>;
}

/** Gives undefined if no replica saw the call. When `signal` aborts, it and the reply's body must fail. */
export type Runner = (token: string, signal: AbortSignal) => Promise<Reply | undefined>;

/** The right to run a call. Other agents leave the call alone for as long as this one has the token. */
export class Attempt {
  readonly token = randomId();
  readonly abort = new AbortController();
  found: Found | undefined;
  result: PayloadWriter | undefined;
}

/** `again` is why the call should run again, or undefined if the attempt does not count. */
type Outcome = { ending: Ending } | { again: string | undefined };

/** Settles once the stream takes more, or never will. */
function drained(stream: Writable, signal: AbortSignal): Promise<void> {
  return new Promise((resolve) => {
    const done = (): void => {
      stream.off('drain', done).off('close', done);
      signal.removeEventListener('abort', done);
      resolve();
    };
    if (stream.destroyed || signal.aborted) return resolve();
    stream.on('drain', done).on('close', done);
    signal.addEventListener('abort', done);
  });
}

export class Attempts {
  readonly #open = new Map<string, Attempt>();
  /** By the number of the call's entry. */
  readonly #running = new Map<number, Attempt>();
  readonly #closed = new Notifier();

  constructor(
    private readonly means: StoredMeans,
    private readonly ledger: CallLedger,
    private readonly limits: BufferLimits,
    private readonly relay: AnswerRelay,
  ) {
    means.notices.heard.listen(({ kind, seq }) => {
      if (kind === 'ended') this.#running.get(seq)?.abort.abort();
    });
  }

  readonly handlers = {
    [STORED_ROUTES.held]: async (question: unknown): Promise<object> => ({
      tokens: tokensSchema.parse(question).tokens.filter((token) => this.holds(token)),
    }),
  };

  get size(): number {
    return this.#running.size;
  }

  holds(token: string): boolean {
    return this.#open.has(token);
  }

  isRunning(seq: number): boolean {
    return this.#running.has(seq);
  }

  /** To be called before the token is written anywhere. */
  open(): Attempt {
    const attempt = new Attempt();
    this.#open.set(attempt.token, attempt);
    return attempt;
  }

  close({ token, found, abort }: Attempt): void {
    abort.abort();
    this.#open.delete(token);
    if (found && this.#running.get(found.record.entry.seq)?.token === token)
      this.#running.delete(found.record.entry.seq);
    this.#closed.notify();
  }

  /** Runs the call that `attempt` holds, records the outcome, and closes the attempt. It never fails. */
  async run(attempt: Attempt, found: Found, runner: Runner): Promise<void> {
    const { ledger, means } = this;
    const { token, abort } = attempt;
    const { entry } = found.record;
    attempt.found = found;
    this.#running.set(entry.seq, attempt);
    if (means.signal.aborted) abort.abort();
    void this.#keepAlive(attempt, found.record);
    try {
      const outcome = await this.#perform(attempt, found.record, runner);
      abort.abort();
      if ('again' in outcome) {
        const cause = means.signal.aborted ? undefined : outcome.again;
        await ledger.insist(entry, () => ledger.release(entry, token, cause, attempt.found));
        await attempt.result?.discard();
        return;
      }
      const { ending } = outcome;
      // A caller that has the answer needs no other attempt, whoever holds the call by now.
      const decide = ({ holder }: CallRecord): Ending | undefined =>
        holder?.token === token || typeof ending === 'string' ? ending : undefined;
      const record = await ledger.insist(entry, () => ledger.end(entry, decide, attempt.found));
      const first = typeof ending === 'object' && 'result' in ending ? ending.result[0] : undefined;
      if (first === undefined || record?.ended?.result?.[0] !== first) await attempt.result?.discard();
    } catch (error) {
      if (!means.signal.aborted)
        means.log.warn({ id: entry.id, cause: messageOf(error) }, 'cannot settle a stored call');
    } finally {
      this.close(attempt);
    }
  }

  /** Gives the running calls back, if NATS answers soon. Otherwise the other agents find out. */
  async stop(): Promise<void> {
    for (const { abort } of this.#open.values()) abort.abort();
    await this.#closed.until(() => this.#running.size === 0, LAST_WORDS_MS);
  }

  async #perform(attempt: Attempt, record: CallRecord, runner: Runner): Promise<Outcome> {
    const { token, abort } = attempt;
    let caller: Writable | undefined;
    try {
      const reply = await runner(token, abort.signal);
      if (!reply) return { again: undefined };
      const { status, headers } = reply;
      caller = await this.relay.offer(record, token, { status, headers });
      if (!caller || record.keep) return await this.#keep(attempt, record, reply, caller);
      caller.once('close', () => abort.abort());
      if (caller.destroyed) abort.abort();
      for await (const data of reply.body) if (!caller.write(data)) await drained(caller, abort.signal);
      caller.end();
      return { ending: 'delivered' };
    } catch (error) {
      const timedOut = codeOf(error) === 'function_timeout';
      const cause = abort.signal.aborted ? 'the call was interrupted' : messageOf(error);
      const stated = new WeftError(timedOut ? 'function_timeout' : 'function_failed', cause);
      if (!caller?.writableEnded) caller?.destroy(stated);
      if (caller && !record.keep) return { ending: 'abandoned' };
      return timedOut ? { ending: stated } : { again: cause };
    }
  }

  /** Stores the reply, and passes it to `caller` for as long as that listens. Neither one's trouble stops the other. */
  async #keep(attempt: Attempt, { entry }: CallRecord, reply: Reply, caller: Writable | undefined): Promise<Outcome> {
    const { store, config } = this.means;
    const { status, headers, body } = reply;
    const { signal } = attempt.abort;
    const admit = (bytes: number) => this.limits.admitResult(entry.scope, bytes);
    const writer = new PayloadWriter(store.results, entry.scope, { status, headers }, admit);
    attempt.result = writer;
    let left = parseSize(config.limits.invocation);
    let trouble: unknown;
    const note = (error: unknown): undefined => {
      trouble ??= error;
    };
    for await (const data of body) {
      const flowing = !caller || caller.destroyed || caller.write(data);
      left -= data.length;
      if (left < 0 && !trouble) {
        const limit = `${config.limits.invocation} (limits.invocation)`;
        note(new WeftError('too_large', `the call ran, but its result was not kept: it is over ${limit}`));
      }
      if (!trouble) await writer.write(data).catch(note);
      if (!flowing && caller.writableNeedDrain) await drained(caller, signal);
      if (trouble && (!caller || caller.destroyed)) break;
    }
    caller?.end();
    const finish = (): Promise<number[]> => writer.renew().then(() => writer.finish());
    const result = trouble ? undefined : await finish().catch(note);
    if (result) return { ending: { result } };
    if (trouble instanceof WeftError && trouble.code !== 'unavailable') return { ending: trouble };
    return { again: `its result could not be stored: ${messageOf(trouble)}` };
  }

  /** Ends an attempt whose call was taken away, and keeps what a long one has written from ageing out. */
  async #keepAlive(attempt: Attempt, { entry }: CallRecord): Promise<void> {
    const { store } = this.means;
    const { token, abort } = attempt;
    const { keepMs, queueMs } = store.streams.settings;
    let writtenAt = performance.now();
    for (await pause(CHECK_MS, abort.signal); !abort.signal.aborted; await pause(CHECK_MS, abort.signal)) {
      try {
        const isOld = performance.now() - writtenAt > (keepMs + queueMs) / 2;
        const renew = (record: CallRecord | undefined): CallRecord | undefined =>
          isOld && record?.holder?.token === token ? record : undefined;
        const found = await store.update(entry, renew);
        if (found?.record.holder?.token === token) attempt.found = found;
        else if (found && found.seq > (attempt.found?.seq ?? 0)) abort.abort();
        else if (!found) await store.catchUp().then(async () => (await store.read(entry)) || abort.abort());
        if (isOld) writtenAt = performance.now();
        if (!abort.signal.aborted) await attempt.result?.renew(keepMs / 2);
      } catch {
        // The call goes on while NATS is away.
      }
    }
  }
}
