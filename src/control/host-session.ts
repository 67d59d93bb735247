import { Metadata, type ServerDuplexStream, status } from '@grpc/grpc-js';
import type { Draft } from '../raft-view/draft.js';
import type { GroupCommit } from '../raft-view/group-commit.js';
import type { View } from '../raft-view/view.js';
import { messageOf } from '../resources/errors.js';
import type { GuestReport } from '../resources/guest.js';
import type { Inventory } from '../resources/host.js';
import type { LeaderMessage, NodeMessage } from '../rpc/contract.js';
import type { Log } from '../runtime/log.js';
import { type Loop, startLoop } from '../runtime/waiting.js';
import { listAppliances } from './appliances.js';
import { advance, applyReport, assignmentsOf, keep } from './lifecycle.js';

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
  /** The instances whose leases start anew. */
  grant(): Promise<string[]>;
}

/** One host's stream, on the leader: desired state goes down, and reports come up. */
export class HostSession {
  readonly #closed = new AbortController();
  readonly #loop: Loop;
  #inventory: Inventory | undefined;
  #reports = new Map<string, GuestReport>();
  #sentAssignments = '';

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
    this.sendDesired();
  }

  get open(): boolean {
    return !this.#closed.signal.aborted;
  }

  close(code: status, why: string): void {
    if (this.open) refuse(this.call, code, why);
    this.#closed.abort();
  }

  /** Call when the host's record or any of its microVMs has changed. */
  sendDesired(): void {
    const { view, host, keyHash } = this.options;
    if (view.get('hosts', host)?.row.internal.keyHash !== keyHash)
      this.close(status.PERMISSION_DENIED, "the host's certificate was revoked");
    if (!this.open) return;
    const assignments = assignmentsOf(view, host);
    const summary = assignments
      .map(({ uid, instance, remove, config, stopGraceMs }) =>
        [uid, instance?.id, instance?.stop, remove, config?.revision, stopGraceMs].join(),
      )
      .sort();
    if (JSON.stringify(summary) === this.#sentAssignments) return;
    this.#sentAssignments = JSON.stringify(summary);
    this.call.write({ desired: { revision: view.revision, assignments } });
  }

  #hear({ inventory, report, sentAtMs }: NodeMessage): void {
    if (!this.open) return;
    this.options.onHeard();
    this.#inventory = inventory ?? this.#inventory;
    if (report) this.#reports = new Map(report.guests.map((guest) => [guest.uid, guest]));
    if (inventory || report) this.#loop.wake();
    // The answer is the grant, so a leader that cannot reach a quorum is silent, and the host looks for another.
    this.options.grant().then(
      (instances) => this.open && this.call.write({ grant: { sentAtMs, instances } }),
      () => {},
    );
  }

  async #record(): Promise<void> {
    const { view, term, host } = this.options;
    if (!this.#inventory) return;
    // Submitted together, so that the host turns Ready in the same batch as its microVMs change.
    const hostStep = term.reconcile((draft) => this.#recordHost(draft));
    const steps = view
      .find('microvms', 'host', host)
      .map(({ id }) => term.reconcile((draft) => this.#recordGuest(draft, id)));
    const cleared = view
      .find('remnants', 'host', host)
      .filter(({ id }) => this.#reports.get(id)?.state.phase === 'removed');
    await Promise.all([
      hostStep,
      ...steps,
      ...cleared.map(({ id }) => term.reconcile((draft) => draft.delete('remnants', id))),
    ]);
  }

  #recordHost(draft: Draft): void {
    const host = draft.get('hosts', this.options.host)?.row;
    if (!this.open || host?.internal.keyHash !== this.options.keyHash) return;
    const { createdAt, observedGeneration, draining } = host.status;
    draft.put('hosts', host.name, {
      ...host,
      status: { phase: 'Ready', ...this.#inventory, draining, observedGeneration, createdAt },
    });
    if (this.#inventory?.appliance) listAppliances(draft);
  }

  #recordGuest(draft: Draft, id: string): void {
    const vm = draft.get('microvms', id)?.row;
    if (!this.open || vm?.internal.claim?.host !== this.options.host) return;
    const report = this.#reports.get(vm.internal.claim.uid);
    keep(draft, id, report ? applyReport(draft, vm, report) : advance(draft, vm));
  }
}
