import { type Entry, type Queue, queueName } from '../jetstream/call-store.js';
import { codeOf, messageOf } from '../resources/errors.js';
import { startLoop } from '../runtime/waiting.js';
import { type Attempts, tokensSchema } from './attempts.js';
import type { CallLedger } from './call-ledger.js';
import type { QueueDepths } from './queue-depths.js';
import { STORED_ROUTES, type StoredMeans } from './stored-means.js';

const SWEEP_MS = 500;
/** The queues of a healthy DC are its own agent's job, unless that cannot reach NATS. */
const OTHERS_EVERY = 10;
/** Calls start and expire in order, so little is to be found behind this many that merely wait. */
const WAITING_AT_HEAD = 3;
const WAITING_BEHIND = 20;
const MOST_AT_ONCE = 32;
/** In one walk, so that one queue does not keep the others from their next pass. Ending a call takes several writes. */
const MOST_SEEN = 256;
const MOST_ENDED = 32;
const ASK_MS = 2000;
/** On top of the time after which a peer counts as silent. */
const SILENT_MS = 1500;

/** The calls that other agents seem to be running, by DC and token. */
type Holds = Map<string, Map<string, Entry>>;

/** Frees the calls of lost agents, ends those that cannot run, and makes up for lost notices. */
export class Sweeper {
  /** Where the slow walk through each queue goes on. */
  #places = new Map<string, number>();
  readonly #silentSince = new Map<string, number>();
  #passes = 0;
  readonly #wake: () => void;
  #warnedUpTo = 0;

  constructor(
    private readonly means: StoredMeans,
    private readonly depths: QueueDepths,
    private readonly ledger: CallLedger,
    private readonly attempts: Attempts,
  ) {
    const { signal, view } = means;
    this.#wake = startLoop(() => this.#pass(), {
      everyMs: SWEEP_MS * view.slowness,
      signal,
      onError: this.#onError,
    }).wake;
  }

  readonly #onError = (error: unknown): void =>
    this.means.log.debug({ cause: messageOf(error) }, 'cannot sweep the stored calls');

  async #pass(): Promise<void> {
    const { config, peers, view } = this.means;
    if (this.depths.queues().length === 0) {
      this.#silentSince.clear();
      await this.depths.any();
      return;
    }
    for (const { name } of config.dcs) {
      const isSilent = name !== config.dc && peers.troubleOf(name) === 'silent';
      if (!isSilent) this.#silentSince.delete(name);
      else if (!this.#silentSince.has(name)) this.#silentSince.set(name, performance.now());
    }
    if (!view.synced) return;
    const all = this.depths.queues().map(({ queue }) => queue);
    const names = new Set(all.map(queueName));
    this.#places = new Map([...this.#places].filter(([name]) => names.has(name)));
    const heir = config.dcs.find(({ name }) => peers.isHealthy(name))?.name ?? config.dc;
    const isMine = ({ dc }: Queue): boolean => dc === config.dc || (!peers.isHealthy(dc) && heir === config.dc);
    const queues = ++this.#passes % OTHERS_EVERY === 0 ? all : all.filter(isMine);
    const holds: Holds = new Map();
    for (let at = 0; at < queues.length; at += MOST_AT_ONCE)
      await Promise.all(
        queues.slice(at, at + MOST_AT_ONCE).map((queue) => this.#sweep(queue, holds).catch(this.#onError)),
      );
    await Promise.all([...holds].map(([dc, calls]) => this.#freeLost(dc, calls).catch(this.#onError)));
  }

  async #sweep(queue: Queue, holds: Holds): Promise<void> {
    const name = queueName(queue);
    const behindHead = await this.#walk(queue, 0, WAITING_AT_HEAD, holds);
    const from = behindHead && Math.max(behindHead, this.#places.get(name) ?? 0);
    this.#places.set(name, from && (await this.#walk(queue, from, WAITING_BEHIND, holds)));
  }

  /** Gives the place to go on from, or 0 at the queue's end. */
  async #walk(queue: Queue, from: number, mostWaiting: number, holds: Holds): Promise<number> {
    const { store, notices, signal } = this.means;
    let next = from;
    let [seen, waiting, ended] = [0, 0, 0];
    for (let batch = mostWaiting; !signal.aborted; batch = Math.min(MOST_AT_ONCE, batch * 2)) {
      const entries: Entry[] = [];
      while (entries.length < batch) {
        const entry = await store.peek(queue, next);
        if (!entry) break;
        entries.push(entry);
        next = entry.seq + 1;
      }
      const fates = await Promise.all(
        entries.map((entry) => this.#tend(entry, holds).catch((error) => this.#skip(entry, error))),
      );
      const due = entries.filter((_, index) => fates[index] === 'waits');
      // An adopted call counts as demand only once it is known to wait.
      for (const { seq } of queue.adopted ? due : due.slice(0, waiting === 0 ? 1 : 0))
        notices.tell({ kind: 'waiting', queue, seq });
      seen += entries.length;
      waiting += due.length;
      ended += fates.filter((fate) => fate === 'ended').length;
      if (entries.length < batch) break;
      if (ended >= MOST_ENDED) this.#wake();
      if (waiting >= mostWaiting || ended >= MOST_ENDED || seen >= MOST_SEEN) return next;
    }
    return 0;
  }

  /** A record that cannot be read ages out, and then its entry is void. */
  #skip({ id, seq }: Entry, error: unknown): undefined {
    if (codeOf(error) === 'unavailable') throw error;
    if (seq > this.#warnedUpTo) this.means.log.warn({ id, cause: messageOf(error) }, 'skipping a stored call');
    this.#warnedUpTo = Math.max(this.#warnedUpTo, seq);
  }

  async #tend(entry: Entry, holds: Holds): Promise<'waits' | 'ended' | undefined> {
    const { store } = this.means;
    if (this.attempts.isRunning(entry.seq)) return undefined;
    let found = await store.read(entry);
    if (this.ledger.judge(entry, found?.record).is === 'void') {
      await store.catchUp();
      found = await store.read(entry);
    }
    const verdict = this.ledger.judge(entry, found?.record);
    if (verdict.is === 'void' || verdict.is === 'over') await this.ledger.clear(entry, found);
    if (verdict.is === 'doomed') await this.ledger.doom(entry, found);
    if (verdict.is === 'held') {
      const { dc, token } = verdict.holder;
      holds.set(dc, (holds.get(dc) ?? new Map()).set(token, entry));
    }
    if (verdict.is === 'due') return 'waits';
    return ['void', 'over', 'doomed'].includes(verdict.is) ? 'ended' : undefined;
  }

  async #freeLost(dc: string, calls: Map<string, Entry>): Promise<void> {
    const held = new Set(await this.#stillHeld(dc, [...calls.keys()]));
    const lost = [...calls].filter(([token]) => !held.has(token));
    const cause = `the appliance of DC ${dc} was lost while it ran the call`;
    for (let at = 0; at < lost.length; at += MOST_AT_ONCE)
      await Promise.all(
        lost.slice(at, at + MOST_AT_ONCE).map(([token, entry]) => this.ledger.release(entry, token, cause)),
      );
  }

  /** In doubt, all are. */
  async #stillHeld(dc: string, tokens: string[]): Promise<string[]> {
    const { config, peers, view, signal } = this.means;
    if (dc === config.dc) return tokens.filter((token) => this.attempts.holds(token));
    if (!config.dcs.some(({ name }) => name === dc)) return [];
    if (!peers.healthOf(dc)) {
      const silentMs = performance.now() - (this.#silentSince.get(dc) ?? Number.POSITIVE_INFINITY);
      return silentMs > SILENT_MS * view.slowness ? [] : tokens;
    }
    return peers
      .ask(dc, STORED_ROUTES.held, { tokens }, ASK_MS * view.slowness, signal)
      .then((reply) => tokensSchema.parse(reply).tokens)
      .catch(() => tokens);
  }
}
