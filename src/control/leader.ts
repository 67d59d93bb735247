import { status } from '@grpc/grpc-js';
import type { GroupCommit } from '../raft-view/group-commit.js';
import { type Commit, changesTo } from '../raft-view/history.js';
import type { View } from '../raft-view/view.js';
import { messageOf } from '../resources/errors.js';
import type { Log } from '../runtime/log.js';
import { type Loop, startLoop } from '../runtime/waiting.js';
import { HostSession, type SessionCall } from './host-session.js';
import { expireReplies } from './idempotency.js';
import { advance } from './lifecycle.js';

export interface LeaderOptions {
  view: View;
  log: Log;
  hostTimeoutMs: number;
}

/** The controllers, for one term of office. All that they keep in memory starts afresh with the next term. */
export class Leader {
  readonly #sessions = new Map<string, HostSession>();
  readonly #heardAt = new Map<string, number>();
  readonly #since = performance.now();
  readonly #pending: Loop;

  constructor(
    readonly term: GroupCommit,
    private readonly options: LeaderOptions,
  ) {
    const { signal } = term;
    const onError = (error: unknown): void => options.log.warn({ cause: messageOf(error) }, 'a controller failed');
    this.#pending = startLoop(() => this.#placePending(), { everyMs: 5000, signal, onError });
    startLoop(() => this.#markSilentHosts(), { everyMs: 250, signal, onError });
    startLoop(() => expireReplies(options.view, term), { everyMs: 60_000, signal, onError });
    const stopListening = options.view.changed.listen((commit) => this.#react(commit));
    signal.addEventListener('abort', () => {
      stopListening();
      for (const session of this.#sessions.values())
        session.close(status.UNAVAILABLE, 'this appliance no longer leads');
    });
  }

  attach(call: SessionCall, host: string, keyHash: string): void {
    const { view, log } = this.options;
    const onHeard = (): void => void this.#heardAt.set(host, performance.now());
    onHeard();
    this.#sessions.get(host)?.close(status.ABORTED, 'the host opened a newer session');
    this.#sessions.set(host, new HostSession(call, { host, keyHash, view, log, term: this.term, onHeard }));
    log.info({ host }, 'host connected');
  }

  #react(commit: Commit | undefined): void {
    const vms = commit ? changesTo('microvms', commit) : [];
    const hosts = commit ? changesTo('hosts', commit).map(({ id }) => id) : [...this.#sessions.keys()];
    const holders = vms.flatMap(({ before, after }) => [
      before?.row.internal.claim?.host,
      after?.row.internal.claim?.host,
    ]);
    for (const host of new Set([...hosts, ...holders])) this.#sessions.get(host ?? '')?.sendDesired();
    const freed = vms.some(({ before, after }) => before?.row.internal.claim && !after?.row.internal.claim?.instance);
    if (freed || hosts.length > 0 || (commit && changesTo('flavors', commit).length > 0)) this.#pending.wake();
  }

  #advance(id: string): Promise<void> {
    return this.term.reconcile((draft) => {
      const vm = draft.get('microvms', id)?.row;
      if (vm) draft.put('microvms', id, advance(draft, vm));
    });
  }

  async #placePending(): Promise<void> {
    const waiting = this.options.view.find('microvms', 'phase', 'Pending');
    waiting.sort((a, b) => a.row.status.createdAt.localeCompare(b.row.status.createdAt));
    await Promise.all(waiting.map(({ id }) => this.#advance(id)));
  }

  async #markSilentHosts(): Promise<void> {
    const { view, hostTimeoutMs, log } = this.options;
    const isSilent = (host: string): boolean =>
      performance.now() - (this.#heardAt.get(host) ?? this.#since) > hostTimeoutMs;
    const mark = async (name: string): Promise<void> => {
      this.#sessions.get(name)?.close(status.UNAVAILABLE, 'the host was silent for too long');
      this.#sessions.delete(name);
      await this.term.reconcile((draft) => {
        const host = draft.get('hosts', name)?.row;
        if (host?.status.phase !== 'Ready' || !isSilent(name)) return;
        draft.put('hosts', name, { ...host, status: { ...host.status, phase: 'Unknown' } });
      });
      await Promise.all(view.find('microvms', 'host', name).map(({ id }) => this.#advance(id)));
    };
    const silent = view.all('hosts').filter(({ id, row }) => row.status.phase !== 'Pending' && isSilent(id));
    for (const { id, row } of silent) if (row.status.phase === 'Ready') log.warn({ host: id }, 'host is silent');
    await Promise.all(silent.map(({ id }) => mark(id)));
  }
}
