import type { Draft } from '../raft-view/draft.js';
import type { GroupCommit } from '../raft-view/group-commit.js';
import type { State } from '../raft-view/state.js';
import { isPooled, type StoredMicroVm } from '../resources/stored.js';
import { pause } from '../runtime/waiting.js';
import { drainOf } from './drain.js';
import { afterHostRemoval, afterLease, evict, keep } from './lifecycle.js';
import { endSettling, isSettling } from './settling.js';
import { Tenures } from './tenures.js';

/** Heartbeats wait this long for one another, or a large cluster would keep etcd busy with one guard after another. */
const GATHER_MS = 25;
/** Well below the shortest lease, so that a new one is seen long before it can lapse. */
const LOOK_EVERY_MS = 1000;
const MOVES_AT_ONCE = 64;
const BETWEEN_TURNS_MS = 50;

/** Covers the watchdog's own delay in killing, and a host's clock that runs slower than the leader's. */
export function marginFor(leaseMs: number): number {
  return 1000 + leaseMs / 20;
}

/** The leases of `move` microVMs, and all that takes microVMs off a host, for one term of office. */
export class Moves {
  readonly #tenures = new Tenures();
  #gathering: Promise<void> | undefined;
  /** The microVMs whose leases had lapsed at the last look. No other lease lapses before `#lookAt`. */
  #lapsed: string[] = [];
  #lookAt = 0;

  constructor(
    private readonly view: State,
    private readonly term: GroupCommit,
    private readonly moveLeaseMs: number,
  ) {}

  /**
   * The instances on `host` that may run for another lease. The decision takes its turn among the writes, so it sees
   * every move admitted before it; and it waits for the guard, so a leader that is cut off grants nothing.
   */
  async grant(host: string, keyHash: string): Promise<string[]> {
    const leased = (state: State): string[] => {
      if (state.get('hosts', host)?.row.internal.keyHash !== keyHash || isSettling(state)) return [];
      const ids = [];
      for (const { row } of state.find('microvms', 'leasedOn', host)) {
        const instance = row.internal.claim?.instance;
        if (instance?.leaseMs && !instance.stop) ids.push(instance.id);
      }
      return ids;
    };
    if (leased(this.view).length === 0) return [];
    this.#gathering ??= pause(GATHER_MS).then(() => {
      this.#gathering = undefined;
    });
    await this.#gathering;
    const { value } = await this.term.submit((draft) => {
      const ids = leased(draft);
      for (const id of ids) this.#tenures.renew(id);
      return ids;
    });
    return value;
  }

  /** Moves what has outlived its lease, and empties hosts that are draining or removed. Without `mayJudge`, no silence counts. */
  async pass(mayJudge: boolean): Promise<void> {
    const { view, term } = this;
    if (isSettling(view)) return mayJudge ? this.#settle() : undefined;
    if (performance.now() >= this.#lookAt) this.#lookAtLeases();
    const removed = view.all('removedHosts').map(({ id }) => id);
    const stranded = removed.flatMap((host) => view.find('microvms', 'host', host));
    const due = new Set([...(mayJudge ? this.#lapsed : []), ...stranded.map(({ id }) => id)]);
    await Promise.all([
      this.#takeOffInTurns([...due]),
      ...removed.map((host) => term.reconcile((draft) => forgetHost(draft, host))),
      ...view.find('hosts', 'draining', 'yes').map(({ id }) => term.reconcile((draft) => drainNext(draft, id))),
    ]);
  }

  /** Each is a placement, and a lost DC brings thousands. One that fails holds up no other. */
  async #takeOffInTurns(ids: readonly string[]): Promise<void> {
    const { term } = this;
    const all: Promise<void>[] = [];
    for (let first = 0; first < ids.length && !term.signal.aborted; first += MOVES_AT_ONCE) {
      const turn = ids
        .slice(first, first + MOVES_AT_ONCE)
        .map((id) => term.reconcile((draft) => this.#takeOff(draft, id)));
      all.push(...turn);
      await Promise.allSettled(turn);
      if (all.length < ids.length) await pause(BETWEEN_TURNS_MS);
    }
    await Promise.all(all);
  }

  #lookAtLeases(): void {
    const now = performance.now();
    this.#lookAt = now + LOOK_EVERY_MS;
    const instances = new Set<string>();
    this.#lapsed = [];
    for (const { id, row } of this.view.find('microvms', 'leased', 'yes')) {
      const lapsesAt = this.#lapsesAt(row);
      if (lapsesAt < now) this.#lapsed.push(id);
      else this.#lookAt = Math.min(this.#lookAt, lapsesAt);
      instances.add(row.internal.claim?.instance?.id ?? '');
    }
    this.#tenures.keepOnly(instances);
  }

  /** Waits out the longest lease that the cluster before a restore could have granted, on any host. */
  async #settle(): Promise<void> {
    const isOver = (ms: number): boolean => this.#tenures.hasLapsed('restore', ms + marginFor(ms));
    if (!isOver(this.moveLeaseMs)) return;
    const leaseMs = this.view
      .all('microvms')
      .reduce(
        (most, { row: { internal } }) => Math.max(most, internal.leaseMs ?? 0, internal.claim?.instance?.leaseMs ?? 0),
        this.moveLeaseMs,
      );
    if (isOver(leaseMs)) await this.term.reconcile(endSettling);
  }

  #lapsesAt({ internal: { claim } }: StoredMicroVm): number {
    const { id = '', leaseMs } = claim?.instance ?? {};
    return leaseMs === undefined ? Number.POSITIVE_INFINITY : this.#tenures.lapsesAt(id, leaseMs + marginFor(leaseMs));
  }

  #takeOff(draft: Draft, id: string): void {
    const vm = draft.get('microvms', id)?.row;
    const claim = vm?.internal.claim;
    if (!vm || !claim || (claim.instance?.leaseMs && this.#lapsesAt(vm) >= performance.now())) return;
    // A replica would end as Failed, which its pool would hold against its version.
    if (!draft.get('hosts', claim.host)) keep(draft, id, isPooled(vm) ? undefined : afterHostRemoval(draft, vm));
    else if (claim.instance?.leaseMs) keep(draft, id, afterLease(draft, vm));
  }
}

/** One at a time, so that two do not stop for the same free place. */
function drainNext(draft: Draft, host: string): void {
  const row = draft.get('hosts', host)?.row;
  if (!row?.status.draining) return;
  // Replicas are moved by their pools.
  const moving = drainOf(draft, row)
    .moving.flatMap((id) => draft.get('microvms', id) ?? [])
    .filter(({ row: vm }) => !isPooled(vm));
  const [next] = moving;
  if (next && !moving.some(({ row: vm }) => vm.internal.claim?.instance?.stop))
    keep(draft, next.id, evict(draft, next.row));
}

function forgetHost(draft: Draft, host: string): void {
  const remnants = draft.find('remnants', 'host', host);
  for (const { id } of remnants.slice(0, 500)) draft.delete('remnants', id);
  const volumes = draft.find('volumes', 'host', host);
  for (const { id, row } of volumes.slice(0, 200))
    draft.put('volumes', id, { ...row, status: { ...row.status, phase: 'Lost' } });
  if (remnants.length + volumes.length === 0 && draft.find('microvms', 'host', host).length === 0)
    draft.delete('removedHosts', host);
}
