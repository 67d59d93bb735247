import { Counter, type Registry } from 'prom-client';
import type { ReplicaLoad } from '../resources/guest.js';
import type { Log } from '../runtime/log.js';
import { gauge } from '../runtime/metrics.js';
import type { Running } from '../runtime/teardown.js';
import { Notifier } from '../runtime/waiting.js';
import { type CallSource, Replica, type ReplicaSlot } from './replica.js';
import type { ReplicaSlots } from './replica-slots.js';
import type { ReplicaGate, ReplicaSource, RunningReplica } from './replica-source.js';

const CHECK_EVERY_MS = 3000;

export interface ReplicasOptions {
  source: ReplicaSource;
  log: Log;
  metrics: Registry;
  /** Between two health checks of a healthy replica. Default: 3 s. */
  checkEveryMs?: number | undefined;
}

/** An instance that is restarted keeps its id, but not its address. */
function isSame(a: RunningReplica, b: RunningReplica): boolean {
  return a.instance === b.instance && a.reach.address === b.reach.address && a.reach.port === b.reach.port;
}

/** The replicas of this host. */
export class Replicas implements ReplicaSlots, Running {
  readonly changed = new Notifier();
  /** Fires when a replica has become full. */
  readonly filled = new Notifier();
  /** It has a notifier of its own, or every call would have the host go over all its guests. */
  readonly #gate: ReplicaGate = {
    changed: new Notifier(),
    healthOf: (instance) => this.find(instance)?.health ?? { ready: false },
    mayStop: (instance) => this.find(instance)?.mayStop() ?? true,
  };
  readonly #replicas = new Map<string, Replica>();
  readonly #calls: Counter<'source'>;
  readonly #stopListening: () => void;
  #closed = false;

  constructor(private readonly options: ReplicasOptions) {
    const { source, metrics } = options;
    this.#calls = new Counter({
      name: 'weft_node_calls_total',
      help: 'Calls sent to replicas, from a gateway or from the buffer',
      labelNames: ['source'],
      registers: [metrics],
    });
    gauge(metrics, 'weft_node_slots_used', 'Calls that replicas are running', () => this.#inFlight());
    gauge(metrics, 'weft_node_slots_free', 'Further calls that replicas could take', () =>
      [...this.#replicas.values()].reduce((sum, { free }) => sum + free, 0),
    );
    this.#stopListening = source.changed.listen(() => this.#follow());
    this.#follow();
    source.setGate(this.#gate);
  }

  find(instance: string): Replica | undefined {
    return this.#replicas.get(instance);
  }

  /** Undefined unless it takes calls. */
  findOpen(instance: string): Replica | undefined {
    const replica = this.find(instance);
    return replica?.open && !this.#closed ? replica : undefined;
  }

  open(): ReturnType<ReplicaSlots['open']> {
    return [...this.#replicas.values()]
      .filter(({ open }) => open && !this.#closed)
      .map(({ listed: { instance, serve, serving }, freeForBuffer: free }) => ({ instance, serve, serving, free }));
  }

  take(instance: string, source: CallSource): ReplicaSlot | undefined {
    return this.findOpen(instance)?.take(source);
  }

  loads(): ReplicaLoad[] {
    return [...this.#replicas.values()].flatMap(({ health, load }) => (health.ready || load.inFlight > 0 ? load : []));
  }

  /** Takes no more calls, and waits for those that run. */
  async finishCalls(timeoutMs: number): Promise<void> {
    this.#closed = true;
    this.changed.notify();
    await this.changed.until(() => this.#inFlight() === 0, timeoutMs);
  }

  async stop(): Promise<void> {
    this.#stopListening();
    for (const replica of this.#replicas.values()) replica.end();
  }

  #inFlight(): number {
    return this.loads().reduce((sum, { inFlight }) => sum + inFlight, 0);
  }

  #follow(): void {
    const listed = new Map(this.options.source.replicas().map((each) => [each.instance, each]));
    if (listed.size === 0 && this.#replicas.size === 0) return;
    for (const [instance, replica] of this.#replicas) {
      const now = listed.get(instance);
      if (now && isSame(now, replica.listed)) replica.relist(now);
      else {
        this.#replicas.delete(instance);
        replica.end();
        // The source has just told others of its health, which was that of its last run.
        if (now) this.#gate.changed.notify();
      }
    }
    for (const [instance, each] of listed) if (!this.#replicas.has(instance)) this.#add(each);
    this.changed.notify();
  }

  #add(listed: RunningReplica): void {
    const { source, log, checkEveryMs = CHECK_EVERY_MS } = this.options;
    const { instance } = listed;
    let wasReady = false;
    const replica: Replica = new Replica(listed, {
      log,
      checkEveryMs,
      isListed: () => source.replicas().some((each) => isSame(each, listed)),
      beforeFirstCall: () => source.beforeFirstCall(instance),
      onGate: () => {
        const { ready, reason } = replica.health;
        if (ready !== wasReady)
          log.info({ instance, reason }, ready ? 'a replica is healthy' : 'a replica is unhealthy');
        wasReady = ready;
        this.#gate.changed.notify();
      },
      onSlots: () => this.changed.notify(),
      onLoad: () => this.filled.notify(),
      onCall: (from) => this.#calls.inc({ source: from }),
    });
    this.#replicas.set(instance, replica);
  }
}
