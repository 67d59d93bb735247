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
/** A function that scales to zero often comes back soon, and then finds the connection there. */
const LINGER_MS = 30_000;
const MOST_BACKOFF_MS = 2000;
/** How long an agent that could not be reached is not moved to, although another recommends it. */
const SHUN_MS = 10_000;

export interface WorkerOptions {
  transport: Pick<Transport, 'json' | 'discovery'>;
  tls: MutualTls;
  slots: ReplicaSlots;
  /** With those that are still starting, so that the connection is there when they get healthy. */
  replicas: { readonly changed: Notifier; replicas(): unknown[] };
  log: Log;
}

/** Pulls stored calls for this host's replicas from one agent, while there are any. */
export function startWorker({ transport, tls, slots, replicas, log }: WorkerOptions): Running {
  const teardown = new Teardown();
  const { signal } = teardown;
  /** All but the latest only finish their calls. */
  const links = new Set<WorkerLink>();
  const failedAt = new Map<string, number>();
  const isShunned = (name: string): boolean => performance.now() - (failedAt.get(name) ?? -SHUN_MS) < SHUN_MS;
  const isWanted = (): boolean => replicas.replicas().length > 0;
  let port: number | undefined;
  let preferred: string | undefined;

  /** Gives why the link failed, if it did. */
  const pullFrom = async (target: Target, names: string[], nodePort: number): Promise<string | undefined> => {
    const link = new WorkerLink({ ...target, port: nodePort }, tls, slots);
    links.add(link);
    void link.closed.then(() => links.delete(link));
    const hasBetter = (): boolean => {
      const { nearer = target.name } = link;
      return nearer !== target.name && names.includes(nearer) && !isShunned(nearer);
    };
    let wantedAt = performance.now();
    while (!signal.aborted && performance.now() - wantedAt < LINGER_MS) {
      if (await link.changed.until(() => link.failure !== undefined || hasBetter(), 1000, signal)) break;
      if (isWanted()) wantedAt = performance.now();
      // An appliance that was down may be missing from the list.
      if (link.nearer && !names.includes(link.nearer))
        names.push(
          ...(await transport.discovery.targets().catch(() => []))
            .map(({ name }) => name)
            .filter((name) => name === link.nearer),
        );
    }
    preferred = link.nearer ?? (link.failure === undefined ? target.name : undefined);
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
        const target = fit.find(({ name }) => name === preferred) ?? fit[0] ?? targets[0];
        if (!target) throw new Error('no appliance is known');
        if (signal.aborted) return;
        const names = targets.map(({ name }) => name);
        failure = await pullFrom(target, names, port);
        for (const name of failedAt.keys()) if (!isShunned(name)) failedAt.delete(name);
        if (failure !== undefined) {
          failedAt.set(target.name, performance.now());
          transport.discovery.failed(target);
        }
      } catch (error) {
        failure = messageOf(error);
      }
      if (performance.now() - since > SHUN_MS) failures = 0;
      if (failure !== undefined && failures === 0 && !signal.aborted)
        log.warn({ cause: failure }, 'cannot pull stored calls');
      // Moves count too, in case two agents each recommend the other.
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
