import { type Server, status } from '@grpc/grpc-js';
import { applianceName } from '../resources/addressing.js';
import { addressesOf } from '../resources/config.js';
import { callerOf } from '../rpc/transport.js';
import { type RunOutput, WORKER_SILENCE_MS, workerService } from '../rpc/worker-contract.js';
import { Notifier } from '../runtime/waiting.js';
import { allows } from './call-rules.js';
import type { QueueDepths } from './queue-depths.js';
import type { StoredMeans } from './stored-means.js';
import { type PullCall, type RunCall, WorkerSession } from './worker-session.js';

/** A host has a second one while it moves to a better agent, or before its old one is found dead. */
const MOST_SESSIONS = 4;

/** A replica that its host offers, and that the cluster's state says is that host's to offer. */
export interface Opening {
  session: WorkerSession;
  instance: string;
  pool: string;
  az: string;
  /** Undefined while the host and the view disagree. */
  version: string | undefined;
  free(): number;
}

/** The hosts that pull calls from this agent. */
export class WorkerService {
  readonly changed = new Notifier();
  readonly #sessions = new Map<string, Set<WorkerSession>>();

  constructor(
    private readonly means: StoredMeans,
    private readonly depths: QueueDepths,
  ) {
    depths.changed.listen(() => {
      for (const session of this.#all()) session.noteBacklog();
    });
  }

  get hosts(): number {
    return this.#sessions.size;
  }

  addTo(server: Server): void {
    server.addService(workerService, {
      pull: (call: PullCall) => this.#pull(call),
      run: (call: RunCall) => void this.#run(call),
    });
  }

  openings(): Opening[] {
    const { view } = this.means;
    return this.#all().flatMap((session) => {
      const { host, keyHash } = session.options;
      const row = view.get('hosts', host)?.row;
      if (row?.internal.keyHash !== keyHash) session.end('the cluster no longer knows this host');
      const offers = new Map(session.offers.map((offer) => [offer.instance, offer]));
      if (!row || offers.size === 0) return [];
      const { az } = row.spec;
      return view.find('microvms', 'host', host).flatMap(({ row: { internal } }) => {
        const { replica, goal, claim } = internal;
        const offer = claim?.instance && !claim.instance.stop && offers.get(claim.instance.id);
        const pool = replica && view.get('pools', replica.pool)?.row;
        if (!offer || !pool || goal !== 'run' || !allows(pool, az)) return [];
        const version = offer.version === replica.serving.version ? offer.version : undefined;
        const { instance } = offer;
        const free = (): number => {
          const latest = session.offers.find((each) => each.instance === instance);
          return latest ? session.freeOf(latest) : 0;
        };
        return [{ session, instance, pool: replica.pool, az, version, free }];
      });
    });
  }

  stop(): void {
    for (const session of this.#all()) session.end('the appliance is stopping');
  }

  #all(): WorkerSession[] {
    return [...this.#sessions.values()].flatMap((sessions) => [...sessions]);
  }

  #knownCaller(call: PullCall): ReturnType<typeof callerOf> {
    const { view, signal } = this.means;
    const caller = callerOf(call);
    if (signal.aborted) refuse(call, status.UNAVAILABLE, 'the appliance is stopping');
    else if (caller && view.get('hosts', caller.name)?.row.internal.keyHash === caller.keyHash) return caller;
    else refuse(call, status.PERMISSION_DENIED, 'this appliance does not know this certificate');
    return undefined;
  }

  #pull(call: PullCall): void {
    const { view } = this.means;
    const caller = this.#knownCaller(call);
    if (!caller) return;

    const { name: host, keyHash } = caller;
    const sessions = this.#sessions.get(host) ?? new Set();
    const session: WorkerSession = new WorkerSession(call, {
      host,
      keyHash,
      fingerprint: call.getAuthContext()?.sslPeerCertificate?.fingerprint256,
      silenceMs: Math.round(WORKER_SILENCE_MS * view.slowness),
      news: () => ({ backlog: this.#hasBacklog(host), better: this.#namesOf(this.#better(host)) }),
      onChange: () => {
        if (session.isOver && sessions.delete(session) && sessions.size === 0) this.#sessions.delete(host);
        this.changed.notify();
      },
    });
    this.#sessions.set(host, sessions.add(session));
    if (sessions.size > MOST_SESSIONS) [...sessions][0]?.end('the host has too many streams');
  }

  async #run(call: RunCall): Promise<void> {
    // Hashing its key for every call would cost more than all else that is done here.
    const certificate = call.getAuthContext()?.sslPeerCertificate;
    const sessions = [...(this.#sessions.get(String(certificate?.subject.CN)) ?? [])].filter(
      ({ options }) => options.fingerprint === certificate?.fingerprint256,
    );
    if (sessions.length === 0)
      return refuse(call, status.PERMISSION_DENIED, 'this certificate has no Pull stream here');
    const timer = setTimeout(
      () => refuse(call, status.DEADLINE_EXCEEDED, 'no token came'),
      WORKER_SILENCE_MS * this.means.view.slowness,
    );
    const outputs: AsyncIterator<RunOutput> = call[Symbol.asyncIterator]();
    const first = await outputs.next().catch(() => undefined);
    clearTimeout(timer);
    const token = first?.done === false ? first.value.token : undefined;

    if (!token || !sessions.some((session) => session.accept(token, { call, outputs })))
      refuse(call, status.NOT_FOUND, 'this host has no such invitation');
  }

  #hasBacklog(host: string): boolean {
    const pools = new Set(this.depths.queues().map(({ queue }) => queue.pool));
    if (pools.size === 0) return false;
    return this.means.view
      .find('microvms', 'host', host)
      .some(({ row }) => pools.has(row.internal.replica?.pool ?? ''));
  }

  /** The DC whose agent the host should rather pull from. */
  #better(host: string): string | undefined {
    const { view, config, peers } = this.means;
    const az = view.get('hosts', host)?.row.spec.az ?? config.dc;
    if (az !== config.dc && peers.isHealthy(az)) return az;
    if (peers.isHealthy(config.dc) && !this.depths.isBlind) return undefined;
    // An agent that is cut off hears nobody, and yet the host may reach them.
    const others = config.dcs.map(({ name }) => name).filter((name) => name !== config.dc);
    return others.find((name) => peers.isHealthy(name)) ?? others[Math.floor(Math.random() * others.length)];
  }

  /** A host knows the appliances by SRV, or from its config by address. */
  #namesOf(dc: string | undefined): string[] {
    const { dcs, zone } = this.means.config;
    return dcs
      .filter(({ name }) => name === dc)
      .flatMap((each) => [applianceName(each.name, zone), ...addressesOf(each)]);
  }
}

function refuse(call: PullCall | RunCall, code: status, details: string): void {
  call.emit('error', { code, details });
}
