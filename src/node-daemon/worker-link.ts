import type { Client, ClientDuplexStream } from '@grpc/grpc-js';
import type { Target } from '../client/srv.js';
import { detailsOf } from '../rpc/streams.js';
import { dialRpc } from '../rpc/transport.js';
import {
  type Invitation,
  WORKER_HEARTBEAT_MS,
  WORKER_SILENCE_MS,
  type WorkerNews,
  type WorkerOffers,
  workerService,
} from '../rpc/worker-contract.js';
import type { MutualTls } from '../runtime/pki.js';
import { Notifier } from '../runtime/waiting.js';
import type { ReplicaSlots, Slot } from './replica-slots.js';
import { runStoredCall } from './worker-run.js';

/** A warm call may have taken the offered slot. Waiting for the next keeps warm calls from starving stored ones. */
const SLOT_WAIT_MS = 500;

/** One connection to one agent's WorkerService, and the calls that came over it. */
export class WorkerLink {
  /** Fires when `better` or `failure` may have changed. */
  readonly changed = new Notifier();
  readonly closed: Promise<void>;
  better: string[] = [];
  failure: string | undefined;
  readonly #over = new AbortController();
  readonly #client: Client;
  readonly #call: ClientDuplexStream<WorkerOffers, WorkerNews>;
  /** The invitations that wait for a slot. */
  readonly #waiting = new Set<Invitation>();
  #declined: string[] = [];
  #invitationsSeen = 0;
  /** By token. */
  readonly #calls = new Map<string, AbortController>();
  #backlog = false;
  #retired = false;
  #silentMs = 0;
  #silenceMs = WORKER_SILENCE_MS;
  #offered = { replicas: '', all: '' };
  #due: NodeJS.Immediate | undefined;

  constructor(
    target: Target,
    tls: MutualTls,
    private readonly slots: ReplicaSlots,
  ) {
    const { signal } = this.#over;

    const { path, requestSerialize, responseDeserialize } = workerService.pull;
    this.#client = dialRpc(target, tls, { name: target.name });
    this.#call = this.#client.makeBidiStreamRequest(path, requestSerialize, responseDeserialize);
    this.#call.on('data', (news: WorkerNews) => this.#hear(news));
    this.#call.on('error', (error) => this.close(`${target.name}: ${detailsOf(error)}`));
    this.#call.on('end', () => this.close(`${target.name} ended the stream`));
    // Counted in beats, so that a stall of this process is not taken for the agent's silence.
    const heartbeat = setInterval(() => {
      this.#silentMs += WORKER_HEARTBEAT_MS;
      if (this.#silentMs > this.#silenceMs) this.close(`${target.name} is silent`);
      else if (this.#retired && this.#calls.size === 0) this.close('it is no longer needed');
      else this.#offer('always');
    }, WORKER_HEARTBEAT_MS);
    const stopListening = slots.changed.listen(() => this.#offerSoon());
    this.closed = new Promise((resolve) => {
      signal.addEventListener('abort', () => {
        clearInterval(heartbeat);
        stopListening();
        resolve();
      });
    });
    this.#offer('always');
  }

  /** It takes no more calls, and closes once it has none. */
  retire(): void {
    this.#retired = true;
    this.#offer('always');
  }

  /** Aborts its calls. */
  close(why: string): void {
    if (this.#over.signal.aborted) return;
    this.failure = why;
    this.#over.abort();
    for (const call of this.#calls.values()) call.abort();
    this.#call.cancel();
    this.#client.close();
    this.changed.notify();
  }

  #hear({ invitation, backlog, silenceMs, better, over }: WorkerNews): void {
    if (this.#over.signal.aborted) return;
    this.#silentMs = 0;
    this.#silenceMs = silenceMs;
    this.#backlog = backlog;
    if (invitation) {
      this.#invitationsSeen++;
      void this.#take(invitation);
    } else if (over) {
      this.#calls.get(over)?.abort();
    } else {
      this.better = better;
      this.changed.notify();
    }
    this.#offerSoon();
  }

  async #take(invitation: Invitation): Promise<void> {
    const { slots } = this;
    const over = new AbortController();
    const { signal } = over;
    const { instance, version, token } = invitation;
    const replica = () => slots.open().find((each) => each.instance === instance);
    let slot: Slot | undefined;
    let taking = false;
    const isSettled = (): boolean => {
      // Taking a slot may fire `changed`.
      if (taking || slot) return !taking;
      const serving = replica()?.serving;
      if (!serving || (version ?? serving.version) !== serving.version) return true;
      taking = true;
      slot = slots.take(instance, 'buffer');
      taking = false;
      return slot !== undefined;
    };
    this.#calls.set(token, over);
    this.#waiting.add(invitation);
    await slots.changed.until(isSettled, SLOT_WAIT_MS, signal);
    this.#waiting.delete(invitation);
    if (!slot) this.#declined.push(token);
    this.#offerSoon();
    if (slot) await runStoredCall(this.#client, token, slot, () => replica() !== undefined, signal);
    this.#calls.delete(token);
  }

  #offerSoon(): void {
    this.#due ??= setImmediate(() => {
      this.#due = undefined;
      this.#offer('if-news');
    });
  }

  /** Without a backlog, the slots that warm calls take and free are no news. */
  #offer(when: 'always' | 'if-news'): void {
    if (this.#over.signal.aborted) return;
    const waiting = [...this.#waiting];
    const offers = (this.#retired ? [] : this.slots.open())
      .filter(({ serve }) => serve.protocol === 'http')
      .map(({ instance, serving, free }) => ({
        instance,
        version: serving.version,
        free: Math.max(0, free - waiting.filter((each) => each.instance === instance).length),
      }));
    const replicas = `${this.#invitationsSeen} ${offers.map(({ instance, version }) => instance + version)}`;
    const all = `${replicas} ${offers.map(({ free }) => free)}`;
    const isNews = this.#backlog ? all !== this.#offered.all : replicas !== this.#offered.replicas;
    if (when === 'if-news' && !isNews && this.#declined.length === 0) return;
    this.#call.write({ offers, invitationsSeen: this.#invitationsSeen, declined: this.#declined });
    this.#offered = { replicas, all };
    this.#declined = [];
  }
}
