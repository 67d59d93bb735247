// Moves the results and the log of each attempt from its host into the blob store.

import { Readable } from 'node:stream';
import type { GroupCommit } from '../raft-view/group-commit.js';
import { messageOf, WeftError } from '../resources/errors.js';
import type { Blob } from '../resources/image-source.js';
import { MiB, parseSize, roundSize } from '../resources/quantity.js';
import { type Claim, recordId } from '../resources/stored.js';
import type { StoredTask } from '../resources/stored-task.js';
import { randomId } from '../runtime/secrets.js';
import { openOutput } from './host-calls.js';
import type { LeaderOptions } from './leader-options.js';
import { isRestoring } from './restore.js';
import { microVmOf } from './task-attempts.js';
import { changed } from './task-life.js';

const MOST_AT_ONCE = 4;
const MOST_PER_HOST = 2;
const LONGEST_PAUSE_MS = 30_000;
/** And a second for each Mi. */
const PATIENCE_MS = 60_000;
/** Listing the store takes a pass over all its objects. */
const USAGE_KEPT_MS = 20_000;
/** Whoever follows the log on the host must get to its end before the microVM goes. */
const LINGER_MS = 1000;

/** It works beside the controller, so a slow host or blob store holds up no task. */
export class TaskCollector {
  /** The host of each that is under way, by its claim's uid. */
  readonly #busy = new Map<string, string>();
  #failed = new Map<string, { count: number; retryAt: number }>();
  /** Of all that is stored, since a blob outlives its record for a while. */
  #usage: { until: number; bytes: Promise<Map<string, number>> } | undefined;

  constructor(
    private readonly term: GroupCommit,
    private readonly options: LeaderOptions,
  ) {}

  /** Begins what is due. Returns when to call it again, unless `onDone` comes first. */
  pass(onDone: () => void): number {
    const { view } = this.options;
    const failed = this.#failed;
    let dueAt = Number.POSITIVE_INFINITY;
    if (isRestoring(view)) return dueAt;
    this.#failed = new Map();
    for (const { row: task } of view.find('tasks', 'uncollected', 'yes')) {
      const claim = microVmOf(view, task)?.internal.claim;
      if (!claim || claim.instance) continue;
      const { uid, host } = claim;
      const failure = failed.get(uid);
      if (failure) this.#failed.set(uid, failure);
      const onHost = [...this.#busy.values()].filter((each) => each === host).length;
      if (failure && failure.retryAt > Date.now()) dueAt = Math.min(dueAt, failure.retryAt);
      else if (!this.#busy.has(uid) && this.#busy.size < MOST_AT_ONCE && onHost < MOST_PER_HOST) {
        this.#busy.set(uid, host);
        void this.#collect(task, claim)
          .catch((error) => this.#putOff(task, uid, messageOf(error)))
          .finally(() => {
            this.#busy.delete(uid);
            onDone();
          });
      }
    }
    return dueAt;
  }

  async #collect(task: StoredTask, claim: Claim): Promise<void> {
    const { view, blobs } = this.options;
    const { project = '' } = task;
    if (view.get('hosts', claim.host)?.row.status.phase !== 'Ready')
      throw new WeftError('host_unreachable', `host ${claim.host} does not answer`);
    const usage = await this.#usageNow();
    const over = new AbortController();
    const giveUp = (): void => over.abort();
    let timer = setTimeout(giveUp, PATIENCE_MS * view.slowness);
    this.term.signal.addEventListener('abort', giveUp);
    const store = async (bytes: number, data: AsyncIterable<Uint8Array>): Promise<Blob | undefined> => {
      if (bytes === 0) return undefined;
      const blob = { project, id: randomId(), bytes };
      this.#charge(usage, project, bytes);
      await blobs.put(blob, data).catch((error) => {
        usage.set(project, (usage.get(project) ?? bytes) - bytes);
        throw error;
      });
      return blob;
    };
    try {
      const output = await openOutput(this.options, claim, task.internal.resultsBytes, over.signal);
      clearTimeout(timer);
      timer = setTimeout(giveUp, (PATIENCE_MS + (1000 * output.bytes) / MiB) * view.slowness);
      // It says why an attempt failed, so it must not share the fate of results that are large or do not fit.
      const log = task.internal.log ? undefined : await store(output.log.length, Readable.from([output.log]));
      if (log) await this.#record(task, { phase: 'Pending' }, { log });
      const results = await store(output.bytes, output.tar);
      const { bytes, problem: reason } = output;
      const phase = reason === undefined ? 'Stored' : bytes > 0 ? 'Partial' : 'Lost';
      await this.#record(task, { phase, bytes, reason }, { results, releaseAt: Date.now() + LINGER_MS });
    } finally {
      clearTimeout(timer);
      this.term.signal.removeEventListener('abort', giveUp);
      giveUp();
    }
  }

  #usageNow(): Promise<Map<string, number>> {
    const count = async (): Promise<Map<string, number>> => {
      const sums = new Map<string, number>();
      for (const { project, bytes } of await this.options.blobs.list())
        sums.set(project, (sums.get(project) ?? 0) + bytes);
      return sums;
    };
    if (!this.#usage || this.#usage.until < performance.now()) {
      const bytes = count();
      this.#usage = { until: performance.now() + USAGE_KEPT_MS, bytes };
      bytes.catch(() => {
        if (this.#usage?.bytes === bytes) this.#usage = undefined;
      });
    }
    return this.#usage.bytes;
  }

  #charge(usage: Map<string, number>, project: string, bytes: number): void {
    const { projectBlobs } = this.options.config.limits;
    const used = usage.get(project) ?? 0;
    if (used + bytes > parseSize(projectBlobs))
      throw new WeftError(
        'quota_exceeded',
        `project ${project} may store ${projectBlobs} of images and results, and has no room for ${roundSize(bytes)} more: remove some, and allow ten minutes for that to count`,
      );
    usage.set(project, used + bytes);
  }

  async #putOff(task: StoredTask, uid: string, reason: string): Promise<void> {
    const count = (this.#failed.get(uid)?.count ?? 0) + 1;
    this.#failed.set(uid, { count, retryAt: Date.now() + Math.min(LONGEST_PAUSE_MS, 250 * 2 ** count) });
    await this.#record(task, { phase: 'Pending', reason: reason.slice(0, 500) }).catch((error) =>
      this.options.log.debug({ task: recordId(task), cause: messageOf(error) }, 'cannot say why results are late'),
    );
  }

  #record(
    task: StoredTask,
    results: StoredTask['status']['results'],
    internal: Partial<StoredTask['internal']> = {},
  ): Promise<void> {
    return this.term.reconcile((draft) => {
      const row = draft.get('tasks', recordId(task))?.row;
      if (row && row.status.microvm === task.status.microvm && row.status.results?.phase === 'Pending')
        draft.put('tasks', recordId(task), changed(row, { results }, internal));
    });
  }
}
