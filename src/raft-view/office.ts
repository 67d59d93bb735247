import { setMaxListeners } from 'node:events';
import { Histogram, type Registry } from 'prom-client';
import { messageOf } from '../resources/errors.js';
import type { Log } from '../runtime/log.js';
import { Notifier, startLoop } from '../runtime/waiting.js';
import { GroupCommit } from './group-commit.js';
import { EPOCH_ID, EPOCH_KEY } from './keys.js';
import type { Replica } from './replica.js';
import { putStamp } from './stamp.js';

const POLL_MS = 100;
const CALL_TIMEOUT_MS = 2000;

export interface OfficeOptions {
  dc: string;
  replica: Replica;
  log: Log;
  metrics: Registry;
  signal: AbortSignal;
}

/** Makes this agent the one writer whenever its own etcd member leads Raft. */
export class Office {
  /** Fires when a term begins. */
  readonly taken = new Notifier<GroupCommit>();
  readonly done: Promise<void>;
  #resigned = false;
  /** What etcd last said, and in which Raft term. */
  #seen: { raftTerm: string | undefined; leads: boolean } | undefined;
  #term: { commit: GroupCommit; revision: number } | undefined;
  readonly #onBatch: (jobs: number, seconds: number) => void;

  constructor(private readonly options: OfficeOptions) {
    const { signal, log, metrics } = options;
    const registers = [metrics];
    const seconds = new Histogram({ name: 'weft_commit_seconds', help: 'Time to commit one batch', registers });
    const sizes = new Histogram({
      name: 'weft_commit_writes',
      help: 'Writes in one batch',
      buckets: [1, 4, 16, 64, 256],
      registers,
    });
    this.#onBatch = (jobs, took) => {
      sizes.observe(jobs);
      seconds.observe(took);
    };
    const onError = (error: unknown): void => {
      log.debug({ cause: messageOf(error) }, 'no answer from etcd');
      this.term?.end("the leader's etcd member does not answer");
    };
    const everyMs = POLL_MS * options.replica.view.slowness;
    this.done = startLoop(() => this.#check(), { everyMs, signal, onError }).done.then(() =>
      this.term?.end('the leader is shutting down'),
    );
  }

  /** The writer, while this agent holds office. */
  get term(): GroupCommit | undefined {
    return this.#term?.commit.signal.aborted ? undefined : this.#term?.commit;
  }

  /** The DC that took office last, as far as this view knows. */
  get holder(): string | undefined {
    return this.options.replica.view.get('epoch', EPOCH_ID)?.row.dc;
  }

  /** Leaves office for good, between two batches, so that no write is left in doubt. */
  async resign(): Promise<void> {
    this.#resigned = true;
    const { term } = this;
    await term?.submit(() => {}).catch(() => {});
    term?.end('the leader is handing over');
  }

  async #check(): Promise<void> {
    const { etcd, view } = this.options.replica;
    if (!view.synced) return;
    const raftTerm = this.options.replica.steadyTerm;
    if (raftTerm === undefined || raftTerm !== this.#seen?.raftTerm || (this.#seen.leads && !this.term)) {
      const { id, leader } = await etcd.status(CALL_TIMEOUT_MS * view.slowness);
      this.#seen = { raftTerm: leader === '0' ? undefined : raftTerm, leads: leader === id };
    }
    if (!this.#seen.leads) return this.term?.end('Raft leadership has moved');
    if (view.get('epoch', EPOCH_ID)?.revision !== this.#term?.revision)
      this.term?.end('another appliance wrote the epoch');
    if (!this.term && !this.#resigned) await this.#take();
  }

  async #take(): Promise<void> {
    const { dc, replica, log, signal } = this.options;
    const timeoutMs = CALL_TIMEOUT_MS * replica.view.slowness;
    const value = Buffer.from(JSON.stringify({ dc }));
    const success = [{ request_put: { key: EPOCH_KEY, value } }, putStamp({ at: Date.now(), causes: [] })];
    const { header } = await replica.etcd.txn({ success }, timeoutMs);
    const revision = replica.publicRevision(header.revision);
    // Every earlier leader's commit is before this revision or never lands, so the view is then the whole truth.
    if (!(await replica.view.reach(revision, timeoutMs, signal)) || this.#resigned) return;
    const commit = new GroupCommit(replica, header.revision, this.#onBatch);
    setMaxListeners(0, commit.signal);
    commit.signal.addEventListener('abort', () => log.info({ why: commit.signal.reason }, 'left office'));
    this.#term = { commit, revision };
    log.info({ revision }, 'took office');
    this.taken.notify(commit);
  }
}
