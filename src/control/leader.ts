import { status } from '@grpc/grpc-js';
import type { GroupCommit } from '../raft-view/group-commit.js';
import { type Commit, changesTo } from '../raft-view/history.js';
import { addressesOf } from '../resources/config.js';
import { messageOf } from '../resources/errors.js';
import type { ReplicaLoad } from '../resources/guest.js';
import { parseDuration, parseSize } from '../resources/quantity.js';
import { type Loop, startLoop } from '../runtime/waiting.js';
import { admit } from './admission.js';
import { listAppliances } from './appliances.js';
import { endHolds } from './areas.js';
import { Attention } from './attention.js';
import { type Answer, policiesOf, type WriteRequest } from './commands.js';
import { showOnFunction } from './functions.js';
import { HostSession, type SessionCall } from './host-session.js';
import { expireReplies } from './idempotency.js';
import { collectBlobs } from './images.js';
import type { LeaderOptions } from './leader-options.js';
import { reassignedBy } from './lifecycle.js';
import { Locks } from './locks.js';
import { showOnModels } from './model-status.js';
import { Moves } from './moves.js';
import { CONSTRAINTS } from './placement-inputs.js';
import { PoolController } from './pool-controller.js';
import { snapshotKeepers } from './pool-versions.js';
import { tendReleases } from './release-controller.js';
import { controlRemotes } from './remote-models.js';
import { isRestoring, RESTORING } from './restore.js';
import { markUnknown } from './silence.js';
import { placeWaiting } from './starting.js';
import { controlTasks } from './task-controller.js';
import { Tenures } from './tenures.js';
import { controlUsage } from './usage.js';

/** Admission and the controllers, for one term of office. All that they keep in memory starts afresh with the next. */
export class Leader {
  readonly write: (request: WriteRequest, signal?: AbortSignal) => Promise<Answer>;
  readonly #sessions = new Map<string, HostSession>();
  readonly #heartbeats = new Tenures();
  readonly #attention = new Attention();
  readonly #moves: Moves;
  readonly #pools: PoolController;
  readonly #pending: Loop;
  readonly #releases: Loop;
  readonly #appliances: Loop;

  constructor(
    readonly term: GroupCommit,
    private readonly options: LeaderOptions,
  ) {
    const { config, pki, view, log } = options;
    const { signal } = term;
    const locks = new Locks();

    const { keyring } = pki;
    const policyOf = policiesOf(config, keyring);
    const admission = { term, locks, keyring, view, config, policyOf, quotaBytes: parseSize(config.etcd.quota) };
    this.write = (request, giveUp) => admit(admission, request, giveUp);
    this.#moves = new Moves(view, term, parseDuration(config.moveLease));

    const onError = (error: unknown): void => log.warn({ cause: messageOf(error) }, 'a controller failed');
    const every = (everyMs: number, pass: () => Promise<void>): Loop =>
      startLoop(() => (isRestoring(view) ? undefined : pass()), { everyMs, signal, onError });
    this.#pending = every(5000, () => this.#placePending());
    this.#releases = every(5000, () => term.reconcile(tendReleases));
    every(250, async () => (this.#attention.mayJudge() ? this.#markSilentHosts() : undefined));
    every(200, () => this.#moves.pass(this.#attention.mayJudge()));
    this.#appliances = every(5000, () => term.reconcile(listAppliances));
    every(500, () => term.reconcile(endHolds));
    every(250, () => locks.expire(view, term));
    every(10_000, () => expireReplies(view, term));
    startLoop(() => collectBlobs(options.blobs, term), {
      everyMs: 60_000,
      signal,
      onError: (error) => log.debug({ cause: messageOf(error) }, 'cannot collect blobs'),
    });
    this.#pools = new PoolController(term, options, (draft, pool, shown, id) =>
      pool.owner.kind === 'Model' ? showOnModels(draft, id, pool, shown) : showOnFunction(draft, pool, shown),
    );
    controlTasks(term, options);
    controlRemotes(term, options);
    controlUsage(term, options);
    const stopListening = view.changed.listen((commit) => this.#react(commit));
    signal.addEventListener('abort', () => {
      stopListening();
      for (const session of this.#sessions.values())
        session.close(status.UNAVAILABLE, 'this appliance no longer leads');
    });
  }

  attach(call: SessionCall, host: string, keyHash: string): void {
    const { view, log } = this.options;
    const onHeard = (): void => this.#heartbeats.renew(host);
    const onLoads = (loads: ReplicaLoad[]): void => this.#pools.hear(host, loads);
    const grant = (): Promise<string[]> => this.#moves.grant(host, keyHash);
    onHeard();
    this.#attention.noteArrival(host);
    call.write({ appliances: this.options.config.dcs.flatMap(addressesOf) });
    this.#sessions.get(host)?.close(status.ABORTED, 'the host opened a newer session');
    this.#sessions.set(
      host,
      new HostSession(call, { host, keyHash, view, log, term: this.term, onHeard, onLoads, grant }),
    );
    log.info({ host }, 'host connected');
  }

  #react(commit: Commit | undefined): void {
    if (isRestoring(this.options.view)) {
      for (const session of this.#sessions.values()) session.close(status.UNAVAILABLE, RESTORING);
      return;
    }
    const vms = commit ? changesTo('microvms', commit) : [];
    const remnants = commit
      ? changesTo('remnants', commit).map(({ before, after }) => (before ?? after)?.row.host)
      : [];
    const hosts = commit ? changesTo('hosts', commit).map(({ id }) => id) : [...this.#sessions.keys()];
    const holders = vms.flatMap(reassignedBy);
    const keepers = commit ? snapshotKeepers(this.options.view, commit) : [];
    for (const host of new Set([...hosts, ...holders, ...remnants, ...keepers]))
      this.#sessions.get(host ?? '')?.sendDesired();
    if (hosts.length > 0) this.#appliances.wake();
    if (vms.some(({ before }) => before?.row.internal.pod)) this.#releases.wake();
    const freed = vms.some(
      ({ before, after }) =>
        (before?.row.internal.claim && !after?.row.internal.claim?.instance) ||
        (before?.row.internal.claim?.instance?.stop && !after?.row.internal.claim?.instance?.stop) ||
        before?.row.internal.waiting,
    );
    const relaxed = commit?.changes.some(
      ({ table }) => table === 'restores' || CONSTRAINTS.some((each) => each === table),
    );
    if (freed || relaxed || hosts.length > 0 || remnants.length > 0) this.#pending.wake();
  }

  async #placePending(): Promise<void> {
    let more = false;
    await this.term.reconcile((draft) => {
      more = placeWaiting(draft);
    });
    if (more) this.#pending.wake();
  }

  async #markSilentHosts(): Promise<void> {
    const { view, config, log } = this.options;
    const timeoutMs = parseDuration(config.hostTimeout);
    const isSilent = (host: string): boolean => this.#heartbeats.hasLapsed(host, timeoutMs);
    const hosts = view.all('hosts');
    this.#heartbeats.keepOnly(new Set(hosts.map(({ id }) => id)));
    // That of a host that was removed would otherwise stay, with its last report, until the term ends.
    for (const [host, { open }] of this.#sessions) if (!open) this.#sessions.delete(host);
    const silent = hosts.filter(({ id, row }) => row.status.phase !== 'Pending' && isSilent(id));
    for (const { id, row } of silent) {
      if (row.status.phase === 'Ready') log.warn({ host: id }, 'host is silent');
      this.#sessions.get(id)?.close(status.UNAVAILABLE, 'the host was silent for too long');
      this.#sessions.delete(id);
    }
    await this.term.reconcile((draft) => markUnknown(draft, silent.map(({ id }) => id).filter(isSilent)));
  }
}
