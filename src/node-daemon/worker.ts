import type { Target } from '../client/srv.js';
import type { Transport } from '../client/transport.js';
import { messageOf } from '../resources/errors.js';
import type { WellKnown } from '../resources/messages.js';
import type { Log } from '../runtime/log.js';
import type { MutualTls } from '../runtime/pki.js';
import { type Running, Teardown } from '../runtime/teardown.js';
import { type Notifier, pause } from '../runtime/waiting.js';
import type { ReplicaSlots } from './replica-slots.js';
import { WorkerLink } from './worker-link.js';

const IDLE_MS = 60_000;
const LOOK_MS = 1000;
/** A function that scales to zero often comes back soon, and then finds the connection there. */
const LINGER_MS = 30_000;
const MOST_BACKOFF_MS = 2000;
/** How long the host does not go back to an agent that it has left, although another recommends it. */
const SHUN_MS = 10_000;

interface WorkerOptions {
  transport: Pick<Transport, 'json' | 'discovery'>;
  tls: MutualTls;
  slots: ReplicaSlots;
  /** With those that are still starting, so that the connection is there when they get healthy. */
  replicas: { readonly changed: Notifier; replicas(): unknown[] };
  log: Log;
}

function isAmong({ name, address }: Target, names: string[]): boolean {
  return names.includes(name) || names.includes(address);
}

/** Pulls stored calls for this host's replicas from one agent, while there are any. */
export function startWorker({ transport, tls, slots, replicas, log }: WorkerOptions): Running {
  const teardown = new Teardown();
  const { signal } = teardown;
  /** All but the latest only finish their calls. */
  const links = new Set<WorkerLink>();
  const leftAt = new Map<string, number>();
  const isShunned = (name: string): boolean => performance.now() - (leftAt.get(name) ?? -SHUN_MS) < SHUN_MS;
  const isWanted = (): boolean => replicas.replicas().length > 0;
  let port: number | undefined;
  let preferred: string[] = [];

  /** An appliance that was down may be missing from the list for a while. */
  const isWorthMoving = async (names: string[]): Promise<boolean> => {
    const targets = names.length > 0 ? await transport.discovery.targets().catch(() => []) : [];
    return targets.some((target) => isAmong(target, names) && !isShunned(target.name));
  };

  /** Gives why the link failed, if it did. */
  const pullFrom = async (target: Target, nodePort: number): Promise<string | undefined> => {
    const link = new WorkerLink({ ...target, port: nodePort }, tls, slots);
    links.add(link);
    void link.closed.then(() => links.delete(link));
    let leaving = false;
    for (let wantedAt = performance.now(); !leaving && !signal.aborted && performance.now() - wantedAt < LINGER_MS; ) {
      const better = String(link.better);
      await link.changed.until(() => link.failure !== undefined || String(link.better) !== better, LOOK_MS, signal);
      if (isWanted()) wantedAt = performance.now();
      leaving = link.failure !== undefined || (await isWorthMoving(link.better));
    }
    for (const name of leftAt.keys()) if (!isShunned(name)) leftAt.delete(name);
    if (leaving) leftAt.set(target.name, performance.now());
    preferred = leaving ? link.better : [target.name];
    link.retire();
    return link.failure;
  };

  const keepPulling = async (): Promise<void> => {
    let failures = 0;
    while (!signal.aborted) {
      if (!(await replicas.changed.until(isWanted, IDLE_MS, signal))) continue;
      const since = performance.now();
      let failure: string | undefined;
      try {
        port ??= (await transport.json<WellKnown>({ method: 'GET', path: '/.well-known/weft', signal })).nodePort;
        const targets = await transport.discovery.targets();
        const fit = targets.filter(({ name }) => !isShunned(name));
        const target = fit.find((each) => isAmong(each, preferred)) ?? fit[0] ?? targets[0];
        if (!target) throw new Error('no appliance is known');
        if (signal.aborted) return;
        failure = await pullFrom(target, port);
        if (failure !== undefined) transport.discovery.failed(target);
      } catch (error) {
        failure = messageOf(error);
      }
      if (failure === undefined || performance.now() - since > SHUN_MS) failures = 0;
      if (failure === undefined || signal.aborted) continue;
      if (failures === 0) log.warn({ cause: failure }, 'cannot pull stored calls');
      await pause(Math.min(MOST_BACKOFF_MS, 20 * (2 ** failures++ - 1)) * (0.5 + Math.random()), signal);
    }
  };
  const done = keepPulling();
  teardown.defer(async () => {
    for (const link of links) link.close('the daemon is stopping');
    await done;
  });
  return teardown;
}
