// Whose turn it is. Only the first of each kind of task waits as a microVM, so placement never sees a long queue.

import { addTo, type Tally, whyOverQuota } from '../placement/quota.js';
import type { Draft } from '../raft-view/draft.js';
import { listSome, WeftError } from '../resources/errors.js';
import type { StoredMicroVm } from '../resources/stored.js';
import type { StoredTask } from '../resources/stored-task.js';
import { currentSize } from './flavors.js';
import { startOwned } from './owned.js';
import { membersOf, sizeOfPod } from './releases.js';
import { tallyOf } from './tallies.js';
import { attemptOf, microVmOf } from './task-attempts.js';
import { changed, finish, isLaunched, type Moment, observe } from './task-life.js';

/** Each one that waits at the front costs a pass over the hosts. */
const MOST_AT_FRONT = 32;

/** Tasks with the same shape fit in the same places. */
function shapeOf({ spec: { flavor, azs, hostSelector, volumes = [] }, internal }: StoredTask): string {
  const pods = internal.release?.pods.map((pod) => [pod.requests, pod.hostSelector]);
  return JSON.stringify([flavor, azs, hostSelector, volumes.map(({ name }) => name), pods]);
}

/** One project's queue, for one pass. Its queued tasks must be given their turns in order. */
export class TaskQueue {
  readonly #stuck = new Set<string>();
  /** The volumes that running microVMs and earlier tasks have, and whether all of those only read. */
  readonly #taken = new Map<string, boolean>();
  /** The pools whose replicas have each volume. */
  readonly #served = new Map<string, Set<string>>();
  /** With what the tasks at the front wait for, so that smaller ones cannot starve them. */
  #tally: Tally | undefined;

  constructor(
    private readonly draft: Draft,
    private readonly project: string,
    private readonly moment: Moment,
    private readonly reserveAfterMs: number,
  ) {
    for (const { row } of draft.find('microvms', 'mounting', project)) {
      const { goal, replica } = row.internal;
      if (goal !== 'run') continue;
      this.#take(row.spec.volumes);
      if (replica)
        for (const { name } of row.spec.volumes ?? [])
          this.#served.set(name, (this.#served.get(name) ?? new Set<string>()).add(replica.pool));
    }
  }

  /** Returns the task after its turn. */
  turn(task: StoredTask, vm: StoredMicroVm | undefined): StoredTask {
    if (vm && !isLaunched(task, vm)) this.#stuck.add(shapeOf(task));
    const next = vm || this.moment.now < task.internal.dueAt ? task : this.#tryStart(task);
    if (!next.status.finishedAt) this.#take(task.spec.volumes);
    return next;
  }

  #take(uses: StoredTask['spec']['volumes'] = []): void {
    for (const { name, readOnly = false } of uses) this.#taken.set(name, readOnly && (this.#taken.get(name) ?? true));
  }

  /** Unlike a task, a model's replica may never end by itself. */
  #servedBy(volume: string): string {
    const names = [...(this.#served.get(volume) ?? [])]
      .flatMap((pool) => this.draft.find('models', 'pool', pool))
      .flatMap(({ row }) => (row.internal.weights?.some(({ source }) => source.volume === volume) ? row.name : []));
    return names.length > 0 ? `, which is in use by model ${listSome(names.sort())}` : '';
  }

  #tryStart(task: StoredTask): StoredTask {
    const waits = (reason: string): StoredTask => (reason === task.status.reason ? task : changed(task, { reason }));
    const busy = task.spec.volumes?.find(
      ({ name, readOnly }) => this.#taken.has(name) && !(readOnly && this.#taken.get(name)),
    );
    if (busy) return waits(`it waits for volume ${busy.name}${this.#servedBy(busy.name)}`);
    const shape = shapeOf(task);
    if (this.#stuck.has(shape) || this.#stuck.size >= MOST_AT_FRONT) return task;
    try {
      this.#claimQuota(task);
      const next = this.#start(task);
      if (next.status.phase === 'Queued') this.#stuck.add(shape);
      return next;
    } catch (error) {
      if (!(error instanceof WeftError)) throw error;
      // Hosts come back and quotas are raised, but a lost volume or a secret's key does not return.
      if (error.code === 'invalid') return finish(task, 'Errored', error.message, this.moment.now);
      this.#stuck.add(shape);
      return waits(error.message);
    }
  }

  #claimQuota({ spec, internal }: StoredTask): void {
    const { draft, project } = this;
    const quota = draft.get('projects', project)?.row.spec.quota;
    if (!quota) return;
    const plusOwn = (tally: Tally): Tally => {
      const sum = new Map(tally);
      const sizes = internal.release?.pods.map((pod) => sizeOfPod(draft, pod)) ?? [
        currentSize(draft, spec.flavor ?? ''),
      ];
      for (const size of sizes) addTo(sum, [size]);
      return sum;
    };
    const exceeds = (tally: Tally): string | undefined => whyOverQuota(project, quota, tally, plusOwn(tally));
    const hopeless = exceeds(new Map());
    const before = this.#tally ?? tallyOf(draft, project);
    this.#tally = hopeless ? before : plusOwn(before);
    if (exceeds(before))
      throw new WeftError(
        'quota_exceeded',
        exceeds(tallyOf(draft, project)) ?? 'it waits for quota, behind earlier tasks',
      );
  }

  #start(task: StoredTask): StoredTask {
    const { draft } = this;
    startOwned(
      draft,
      membersOf(draft, attemptOf(task, task.status.attempt + 1), task.internal.release),
      this.reserveAfterMs,
    );

    const holding = changed(task, {}, { holding: true });
    return observe(holding, microVmOf(draft, holding), this.moment);
  }
}
