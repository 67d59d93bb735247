import { type ServiceError, status } from '@grpc/grpc-js';
import type { Target } from '../client/srv.js';
import type { Transport } from '../client/transport.js';
import { messageOf } from '../resources/errors.js';
import type { Inventory } from '../resources/host.js';
import type { WellKnown } from '../resources/messages.js';
import { LEADER_TRAILER, type LeaderMessage, sessionMethod } from '../rpc/contract.js';
import { dialRpc } from '../rpc/transport.js';
import type { Log } from '../runtime/log.js';
import type { MutualTls } from '../runtime/pki.js';
import { pause } from '../runtime/waiting.js';
import { uptimeMs } from '../vmm/watchdog.js';
import type { Guests } from './guests.js';
import type { Replicas } from './replicas.js';

const HEARTBEAT_MS = 1000;
const SILENCE_MS = 3000;
/** The least time between two messages that are sent only because a replica is full. */
const LOADS_MS = 200;
const EAGER_MS = 8000;
const MOST_BACKOFF_MS = 2000;

interface UplinkOptions {
  transport: Transport;
  tls: MutualTls;
  /** Read anew with each report, so that a card that failed its reset is out before its claim is freed. */
  inventory(): Inventory;
  /** The part of the inventory whose changes are news. */
  appliance(): Inventory['appliance'];
  guests: Pick<Guests, 'changed' | 'report' | 'held' | 'want' | 'grant'>;
  replicas: Pick<Replicas, 'filled' | 'loads'>;
  /** The sets of weights that this host has. */
  weights?(): string[];
  log: Log;
  signal: AbortSignal;
  onAppliances(addresses: string[]): void;
  /** Called when the cluster refuses this host's certificate. */
  onRefused(why: string): Promise<void>;
}

interface Ending {
  cause: string;
  /** Whether the other end answered as the leader. */
  served: boolean;
  refused?: boolean;
  silent?: boolean;
  leader?: string | undefined;
}

/** Keeps one stream to the leader. */
export class Uplink {
  readonly done: Promise<void>;
  #connected = false;

  constructor(private readonly options: UplinkOptions) {
    this.done = this.#keepConnected();
  }

  get connected(): boolean {
    return this.#connected;
  }

  async #keepConnected(): Promise<void> {
    const { transport, signal, log, onRefused } = this.options;
    let port: number | undefined;
    let leader: string | undefined;
    let complained = false;
    let servedAt = performance.now();
    const silentUntil = new Map<string, number>();
    while (!signal.aborted) {
      let ending: Ending;
      try {
        port ??= (await transport.json<WellKnown>({ method: 'GET', path: '/.well-known/weft', signal })).nodePort;
        const targets = await transport.discovery.targets();
        // Waiting for a silent appliance again would use up leases, while asking the others is quick.
        const worthAsking = ({ name }: Target): boolean => performance.now() > (silentUntil.get(name) ?? 0);
        const target = targets.find(({ name }) => name === leader) ?? targets.find(worthAsking) ?? targets[0];
        if (!target || signal.aborted) continue;
        ending = await this.#session({ ...target, port });
        transport.discovery.failed(target);
        if (ending.silent) silentUntil.set(target.name, performance.now() + 2 * SILENCE_MS);
      } catch (error) {
        ending = { cause: messageOf(error), served: false };
      }
      if (signal.aborted) return;
      if (ending.refused) await onRefused(ending.cause);
      if (ending.served || (!complained && !ending.leader))
        log.warn({ cause: ending.cause }, 'no session with the leader');
      complained = !ending.leader;
      leader = ending.leader;
      if (ending.served) servedAt = performance.now();
      // Quick through an election. In a longer outage, every host's handshakes would swamp an appliance that is booting.
      const backoffMs = Math.min(MOST_BACKOFF_MS, Math.max(0, performance.now() - servedAt - EAGER_MS) / 4);
      await pause(leader ? 20 : (100 + backoffMs) * (0.5 + Math.random()), signal);
    }
  }

  #session(target: Target): Promise<Ending> {
    const { tls, inventory, guests, replicas, log, signal } = this.options;
    const client = dialRpc(target, tls, { name: target.name });
    const { path, requestSerialize, responseDeserialize } = sessionMethod;
    const call = client.makeBidiStreamRequest(path, requestSerialize, responseDeserialize);
    return new Promise((resolve) => {
      let served = false;
      let over = false;
      let lastReport = '';
      let loadsAt = Number.NEGATIVE_INFINITY;
      let loadsDue: NodeJS.Timeout | undefined;
      const end = (ending: Omit<Ending, 'served'>): void => {
        if (over) return;
        over = true;
        this.#connected = false;
        clearInterval(heartbeat);
        clearTimeout(silence);
        stopListening();
        stopWatchingLoads();
        clearTimeout(loadsDue);
        signal.removeEventListener('abort', quit);
        call.cancel();
        client.close();
        resolve({ ...ending, served });
      };
      const quit = (): void => end({ cause: 'the daemon is stopping' });
      const send = (even: 'if-unchanged' | 'only-news'): void => {
        const report = { guests: guests.report(), weights: this.options.weights?.() };
        const json = JSON.stringify([report, this.options.appliance()]);
        const sentAtMs = uptimeMs();
        const held = lastReport === '' ? guests.held() : undefined;
        if (json !== lastReport)
          call.write({ sentAtMs, report, inventory: inventory(), held, loads: replicas.loads() });
        else if (even === 'if-unchanged') call.write({ sentAtMs, loads: replicas.loads() });
        lastReport = json;
      };
      const heartbeat = setInterval(() => send('if-unchanged'), HEARTBEAT_MS);
      const silence = setTimeout(() => end({ cause: `${target.name} is silent`, silent: true }), SILENCE_MS);
      const stopListening = guests.changed.listen(() => send('only-news'));
      const sendLoads = (): void => {
        loadsDue = undefined;
        loadsAt = performance.now();
        send('if-unchanged');
      };
      const stopWatchingLoads = replicas.filled.listen(() => {
        loadsDue ??= setTimeout(sendLoads, Math.max(0, loadsAt + LOADS_MS - performance.now()));
      });
      signal.addEventListener('abort', quit);
      call.on('data', ({ appliances, desired, grant }: LeaderMessage) => {
        if (over) return;
        if (!served) log.info({ leader: target.name }, 'connected');
        served = this.#connected = true;
        silence.refresh();
        if (appliances?.length) this.options.onAppliances(appliances);
        if (desired) guests.want(desired);
        if (grant) guests.grant(grant.sentAtMs, grant.instances);
      });
      call.on('error', ({ code, details, metadata }: ServiceError) =>
        end({
          cause: details,
          refused: code === status.PERMISSION_DENIED,
          leader: metadata?.get(LEADER_TRAILER)[0]?.toString(),
        }),
      );
      send('only-news');
    });
  }
}
