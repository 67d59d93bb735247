import { isDeepStrictEqual } from 'node:util';
import { Metadata, type ServerDuplexStream, status } from '@grpc/grpc-js';
import type { Draft } from '../raft-view/draft.js';
import type { GroupCommit } from '../raft-view/group-commit.js';
import type { View } from '../raft-view/view.js';
import { messageOf } from '../resources/errors.js';
import type { GuestReport, HeldState, ReplicaLoad } from '../resources/guest.js';
import type { Inventory } from '../resources/host.js';
import type { StoredHost, StoredMicroVm } from '../resources/stored.js';
import type { LeaderMessage, NodeMessage } from '../rpc/contract.js';
import type { Log } from '../runtime/log.js';
import { type Loop, startLoop } from '../runtime/waiting.js';
import { adoptionSteps } from './adoption.js';
import { listAppliances } from './appliances.js';
import { advance, applyReport, assignmentsOf, keep } from './lifecycle.js';
import { snapshotsOn } from './pool-versions.js';
import { isRestoring, originOf } from './restore.js';
import { recordRemnant, straysOn } from './strays.js';

/** A host gets its whole list each time, and answers with its whole report. So the longer that is, the longer the pause. */
const REST_PER_ASSIGNMENT_MS = 2;
const LONGEST_REST_MS = 250;

export type SessionCall = ServerDuplexStream<NodeMessage, LeaderMessage>;

export function refuse(call: SessionCall, code: status, details: string, metadata = new Metadata()): void {
  call.emit('error', { code, details, metadata });
}

export interface SessionOptions {
  host: string;
  keyHash: string;
  view: View;
  term: GroupCommit;
  log: Log;
  onHeard(): void;
  onLoads(loads: ReplicaLoad[]): void;
  /** The instances whose leases start anew. */
  grant(): Promise<string[]>;
}

/** One host's stream, on the leader: desired state goes down, and reports come up. */
export class HostSession {
  readonly #closed = new AbortController();
  readonly #loop: Loop;
  #inventory: Inventory | undefined;
  #reports = new Map<string, GuestReport>();
  /** The rows that are known to follow from these reports, while the host's own row is `host`. */
  #recorded: { host?: StoredHost | undefined; guests: Map<StoredMicroVm, GuestReport | undefined> } = {
    guests: new Map(),
  };
  #weights: string[] | undefined;
  /** What the host's row was last found to follow from. */
  #hostRecorded: readonly unknown[] = [];
  #sentAssignments = '';
  /** Set for a while after desired state was sent. */
  #rest: { hasNews: boolean } | undefined;
  /** Until the host has said what it has, any desired state could delete its disks. */
  #held: HeldState | undefined;
  /** Until it is `served`, the host gets no desired state and no lease, and does not become Ready. */
  #standing: 'new' | 'served' | 'shunned' = 'new';

  constructor(
    private readonly call: SessionCall,
    private readonly options: SessionOptions,
  ) {
    const onError = (error: unknown): void =>
      options.log.warn({ host: options.host, cause: messageOf(error) }, 'cannot record a report');
    this.#loop = startLoop(() => this.#record(), { everyMs: 5000, signal: this.#closed.signal, onError });
    call.on('data', (message: NodeMessage) => this.#hear(message));
    call.on('end', () => this.close(status.UNAVAILABLE, 'the node ended the session'));
    call.on('cancelled', () => this.#closed.abort());
  }

  get open(): boolean {
    return !this.#closed.signal.aborted;
  }

  close(code: status, why: string): void {
    if (this.open) refuse(this.call, code, why);
    this.#closed.abort();
  }

  /** Call when the host's record, any of its microVMs or the snapshots that it should keep may have changed. */
  sendDesired(): void {
    const { view, host, keyHash } = this.options;
    if (view.get('hosts', host)?.row.internal.keyHash !== keyHash)
      this.close(status.PERMISSION_DENIED, "the host's certificate was revoked");
    if (!this.open || this.#standing !== 'served') return;
    if (this.#rest) {
      this.#rest.hasNews = true;
      return;
    }
    const assignments = assignmentsOf(view, host);
    const summary = assignments
      .map(({ uid, instance, remove, config, stopGraceMs, serving }) =>
        [uid, instance?.id, instance?.stop, remove, config?.revision, stopGraceMs, JSON.stringify(serving)].join(),
      )
      .sort();
    const snapshots = snapshotsOn(view, host);
    const sent = JSON.stringify([summary, snapshots]);
    if (sent === this.#sentAssignments) return;
    this.#sentAssignments = sent;
    this.call.write({ desired: { revision: view.revision, assignments, snapshots } });
    this.#restFor(Math.min(LONGEST_REST_MS, assignments.length * REST_PER_ASSIGNMENT_MS));
  }

  #restFor(ms: number): void {
    const rest = { hasNews: false };
    this.#rest = rest;
    setTimeout(() => {
      this.#rest = undefined;
      if (rest.hasNews) this.sendDesired();
    }, ms).unref();
  }

  #hear({ inventory, report, held, sentAtMs, loads = [] }: NodeMessage): void {
    if (!this.open) return;
    if (this.#standing !== 'shunned') this.options.onHeard();
    this.options.onLoads(loads);
    this.#held ??= held;
    this.#inventory = inventory ?? this.#inventory;
    if (report) this.#reports = new Map(report.guests.map((guest) => [guest.uid, this.#sameAsBefore(guest) ?? guest]));
    if (report) this.#weights = report.weights?.length ? report.weights : undefined;
    if (inventory || report) this.#loop.wake();
    if (this.#standing === 'new' && this.#held && this.#isTakenOver(this.#held)) this.#serve(this.#held);
    // The answer is the grant, so a leader that cannot reach a quorum is silent, and the host looks for another.
    (this.#standing === 'served' ? this.options.grant() : Promise.resolve([])).then(
      (instances) => this.open && this.call.write({ grant: { sentAtMs, instances } }),
      () => {},
    );
  }

  #sameAsBefore(guest: GuestReport): GuestReport | undefined {
    const before = this.#reports.get(guest.uid);
    return isDeepStrictEqual(before, guest) ? before : undefined;
  }

  #serve(held: HeldState): void {
    this.#standing = 'served';
    // They are as large as the host's records, and only a takeover reads them.
    this.#held = { ...held, assignments: [] };
    this.sendDesired();
  }

  /** Whether the records already account for all that the host holds. */
  #isTakenOver({ revision }: HeldState): boolean {
    const { view, host } = this.options;
    const origin = originOf(view);
    const recorded = view.get('hosts', host)?.row.internal.origin === origin;
    return revision <= view.revision && (revision >= origin || recorded);
  }

  #shun(why: string): void {
    this.#standing = 'shunned';
    this.options.log.error({ host: this.options.host, why }, 'a host is left alone');
  }

  async #takeOver(held: HeldState | undefined): Promise<void> {
    const { view, host, log } = this.options;
    if (!held) return this.#shun('its first message does not say what it holds');
    if (held.revision > view.revision)
      return this.#shun(
        "it has obeyed a cluster that was formed later than this one: stop this one if it was replaced, or else check the appliances' clocks",
      );
    const steps = adoptionSteps(view, host, held.assignments);
    await Promise.all(steps.map((step) => this.#write(step)));
    if (steps.length > 0) log.info({ host, strays: straysOn(view, host).length }, "took over a host's guests");
    this.#serve(held);
  }

  /** A restore may begin, or the host be removed, in the very batch that this is in. */
  #write(work: (draft: Draft) => void): Promise<void> {
    const { term, host, keyHash } = this.options;
    return term.reconcile((draft) => {
      if (this.open && !isRestoring(draft) && draft.get('hosts', host)?.row.internal.keyHash === keyHash) work(draft);
    });
  }

  async #record(): Promise<void> {
    const { view, host } = this.options;
    if (!this.#inventory) return;
    if (this.#standing === 'new') await this.#takeOver(this.#held);
    if (this.#standing !== 'served') return;
    // Submitted together, so that the host turns Ready in the same batch as its microVMs change.
    const hostStep = this.#write((draft) => this.#recordHost(draft));
    const steps = this.#unrecorded().map((id) => this.#write((draft) => this.#recordGuest(draft, id)));
    const remnants = view.find('remnants', 'host', host).flatMap(({ id }) => this.#reports.get(id) ?? []);
    await Promise.all([
      hostStep,
      ...steps,
      ...remnants.map((report) => this.#write((draft) => recordRemnant(draft, report))),
    ]);
  }

  /** The microVMs whose rows may have to change. It forgets all that it knew of other rows. */
  #unrecorded(): string[] {
    const { view, host: name } = this.options;
    const host = view.get('hosts', name)?.row;
    const known = host === this.#recorded.host ? this.#recorded.guests : undefined;
    this.#recorded = { host, guests: new Map() };
    const ids = [];
    for (const { id, row } of view.find('microvms', 'host', name)) {
      const report = this.#reports.get(row.internal.claim?.uid ?? '');
      if (known?.has(row) && known.get(row) === report) this.#recorded.guests.set(row, report);
      else ids.push(id);
    }
    return ids;
  }

  #recordHost(draft: Draft): void {
    const host = draft.get('hosts', this.options.host)?.row;
    if (!host) return;
    const origin = originOf(this.options.view);
    const causes = [host, origin, this.#inventory, this.#weights];
    if (isDeepStrictEqual(causes, this.#hostRecorded)) return;
    const { createdAt, observedGeneration, draining } = host.status;
    draft.put('hosts', host.name, {
      ...host,
      internal: { ...host.internal, origin, weights: this.#weights },
      status: { phase: 'Ready', ...this.#inventory, draining, observedGeneration, createdAt },
    });
    if (this.#inventory?.appliance) listAppliances(draft);
    if (draft.writes.size === 0) this.#hostRecorded = causes;
  }

  #recordGuest(draft: Draft, id: string): void {
    const vm = draft.get('microvms', id)?.row;
    if (vm?.internal.claim?.host !== this.options.host) return;
    const report = this.#reports.get(vm.internal.claim.uid);
    const next = report ? applyReport(draft, vm, report) : advance(draft, vm);
    // These steps change nothing else. A new leader takes one for every microVM, and a put compares whole rows.
    if (next?.internal !== vm.internal || JSON.stringify(next.status) !== JSON.stringify(vm.status))
      keep(draft, id, next);
    // A report also marks volumes as used, and their rows are not watched here.
    const isPlain = !vm.spec.volumes?.length && !vm.internal.claim.instance?.launch.volumes.length;
    if (isPlain && draft.writes.size === 0 && draft.get('hosts', this.options.host)?.row === this.#recorded.host)
      this.#recorded.guests.set(vm, report);
  }
}
