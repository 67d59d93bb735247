import { rm } from 'node:fs/promises';
import { availableParallelism } from 'node:os';
import { join } from 'node:path';
import { messageOf } from '../resources/errors.js';
import {
  type DesiredState,
  desiredStateSchema,
  type GuestReport,
  type GuestState,
  hasEnded,
  type Instance,
} from '../resources/guest.js';
import type { ImageSource } from '../resources/image-source.js';
import { readState, writeState } from '../runtime/files.js';
import type { Log } from '../runtime/log.js';
import { isAlive } from '../runtime/processes.js';
import type { Running } from '../runtime/teardown.js';
import { type Loop, Notifier, startLoop } from '../runtime/waiting.js';
import type { Fields } from '../vmm/channel.js';
import { endedByItself } from '../vmm/console-log.js';
import { Guest } from '../vmm/guest.js';
import { type GuestRecord, guestsFolder, listGuestUids, readGuestRecord, volumeFile } from '../vmm/guest-record.js';
import { launchGuest, type Machine, releaseGuest } from '../vmm/launch.js';
import { uptimeMs } from '../vmm/watchdog.js';
import { dueToBoot, type Holding, type HostAction, planHost, reportOn } from './plan.js';
import { Preparations, type Sources } from './preparations.js';
import { type Restart, restartAfter } from './restarts.js';

export interface GuestsOptions {
  machine: Machine;
  sources: Sources;
  bootTimeoutMs: number;
  log: Log;
}

interface Slot {
  guest?: Guest;
  /** The instance that is being launched. */
  launching?: { instance: string; restarts: number | undefined };
  /** A launch or a removal that is under way. */
  work?: Promise<void>;
}

/** Makes this host match its desired state. Stopping this leaves every guest running. */
export class Guests implements Running {
  /** Fires when `report` may have changed. */
  readonly changed = new Notifier();
  readonly #slots = new Map<string, Slot>();
  readonly #stopping = new AbortController();
  /** When the lease of each instance ends. It is never on disk: a daemon that restarts launches nothing on an old one. */
  #leases = new Map<string, number>();
  /** Of guests that have ended. `at` is on the clock of `performance.now`. */
  readonly #restarts = new WeakMap<Guest, Restart & { at: number }>();
  readonly #preparations: Preparations;
  #loop: Loop | undefined;
  #desired: DesiredState | undefined;
  #received: DesiredState | undefined;

  private constructor(private readonly options: GuestsOptions) {
    this.#preparations = new Preparations(options.sources, () => this.#loop?.wake());
  }

  /** Adopts the guests that are running, and carries on from the desired state on disk. */
  static async open(options: GuestsOptions): Promise<Guests> {
    const guests = new Guests(options);
    guests.#desired = await readState(guests.#desiredFile, desiredStateSchema);
    const uids = await listGuestUids(options.machine.dir);
    const records = await Promise.all(uids.map((uid) => readGuestRecord(guests.folderOf(uid))));
    for (const [index, uid] of uids.entries()) {
      const record = records[index];
      // One that vanished without a word went down with its host. It is launched again if it is still wanted.
      const known =
        record &&
        (record.outcome ||
          (record.process && isAlive(record.process)) ||
          (await endedByItself(guests.folderOf(uid), record.consoleOffset)));
      if (!known) await releaseGuest(guests.folderOf(uid), options.machine);
      guests.#slots.set(uid, known ? { guest: guests.#follow(uid, record, true) } : {});
    }
    const onError = (error: unknown): void => options.log.error({ err: error }, 'cannot apply the desired state');
    guests.#loop = startLoop(() => guests.#reconcile(), { everyMs: 5000, signal: guests.#stopping.signal, onError });
    return guests;
  }

  folderOf(uid: string): string {
    return join(guestsFolder(this.options.machine.dir), uid);
  }

  /** A state older than one already taken is ignored: it comes from an agent that lags. */
  want(desired: DesiredState): void {
    if (desired.revision <= ((this.#received ?? this.#desired)?.revision ?? 0)) return;
    this.#received = desired;
    this.#loop?.wake();
  }

  /** Takes a grant from the leader, which answers the heartbeat that was sent at `sentAtMs`. */
  grant(sentAtMs: number, instances: readonly string[]): void {
    const leases = new Map<string, number>();
    for (const { uid, instance } of (this.#received ?? this.#desired)?.assignments ?? []) {
      if (!instance?.leaseMs) continue;
      // Counted from the send, not from the answer: the leader's clock for this lease starts later than ours.
      const granted = instances.includes(instance.id) ? sentAtMs + instance.leaseMs : 0;
      const endsAt = Math.max(granted, this.#leases.get(instance.id) ?? 0);
      leases.set(instance.id, endsAt);
      const guest = this.#slots.get(uid)?.guest;
      if (guest?.instance !== instance.id) this.#loop?.wake();
      else if (granted) guest.extendLease(endsAt);
    }
    this.#leases = leases;
  }

  holdings(): Holding[] {
    return [...this.#slots].map(([uid, { guest, launching }]): Holding => {
      if (launching)
        return { uid, instance: launching.instance, state: { phase: 'booting', restarts: launching.restarts } };
      const state = guest?.state && { ...guest.state, restarts: guest.record.restarts?.count };
      const restart = guest && this.#restarts.get(guest);
      return {
        uid,
        instance: guest?.instance,
        state,
        restart: restart && { delayMs: restart.delayMs, due: restart.at <= performance.now() },
      };
    });
  }

  report(): GuestReport[] {
    return reportOn(this.#desired?.assignments ?? [], this.holdings()).map((report) => {
      const reason = this.#preparations.reasonOf(report.instance ?? '');
      return reason ? { ...report, state: { ...report.state, reason } } : report;
    });
  }

  find(uid: string, instance: string): Guest | undefined {
    const guest = this.#slots.get(uid)?.guest;
    return guest?.instance === instance ? guest : undefined;
  }

  imagesInUse(): ImageSource[] {
    const assigned = this.#desired?.assignments.map(({ instance }) => instance?.launch) ?? [];
    const running = [...this.#slots.values()].map(({ guest }) =>
      guest?.state && hasEnded(guest.state) ? undefined : guest?.record.launch,
    );
    return [...assigned, ...running].flatMap((launch) => [launch?.source ?? [], launch?.driver ?? []].flat());
  }

  /** Whether the microVM's console may still get more output. */
  isActive(uid: string): boolean {
    const assignments = (this.#received ?? this.#desired)?.assignments.filter((each) => each.uid === uid) ?? [];
    const [report] = reportOn(assignments, this.holdings());
    return assignments[0]?.instance !== undefined && !(report && hasEnded(report.state));
  }

  async stop(): Promise<void> {
    this.#stopping.abort();
    await this.#loop?.done;
    this.#preparations.keep([]);
    await Promise.all([...this.#slots.values()].map(({ work }) => work));
    for (const { guest } of this.#slots.values()) guest?.detach();
  }

  get #desiredFile(): string {
    return join(this.options.machine.dir, 'desired.json');
  }

  async #reconcile(): Promise<void> {
    const received = this.#received;
    if (received && received !== this.#desired) {
      // On disk first, so that a restart cannot launch what was reported as stopped. With no copy, it launches nothing.
      await writeState(this.#desiredFile, received).catch(async (error) => {
        this.options.log.error({ cause: messageOf(error) }, 'cannot save the desired state');
        await rm(this.#desiredFile, { force: true });
      });
      // Before it is taken over, since from then on a volume is reported as removed.
      for (const { uid } of received.assignments.filter(({ remove }) => remove))
        await rm(volumeFile(this.options.machine.dir, uid), { force: true });
      this.#desired = received;
    }
    if (!this.#desired) return;
    // Emulated boots that share a core would all miss their deadline together.
    const mostBooting = availableParallelism() * (this.options.machine.accelerator.kind === 'kvm' ? 4 : 1);
    const { assignments } = this.#desired;
    this.#preparations.keep(dueToBoot(assignments, this.holdings()).map(({ instance }) => instance));
    const mayBoot = ({ id, leaseMs }: Instance): boolean =>
      this.#preparations.resultOf(id) !== undefined && (!leaseMs || (this.#leases.get(id) ?? 0) > uptimeMs());
    for (const action of planHost(assignments, this.holdings(), mostBooting, mayBoot)) this.#begin(action);
    for (const { uid, instance, config } of assignments)
      if (instance && config) this.find(uid, instance.id)?.link.configure(config);
    this.changed.notify();
  }

  #begin(action: HostAction): void {
    const slot = this.#slots.get(action.uid) ?? {};
    this.#slots.set(action.uid, slot);
    if (slot.work) return;
    if (action.act === 'stop') {
      slot.guest?.stop(action.graceMs);
      return;
    }
    const work = action.act === 'launch' ? this.#launch(slot, action) : this.#remove(action.uid);
    slot.work = work
      .then(
        () => this.#loop?.wake(),
        (error) => this.options.log.error({ uid: action.uid, cause: messageOf(error) }, `cannot ${action.act} a guest`),
      )
      .finally(() => {
        slot.work = slot.launching = undefined;
      });
  }

  async #launch(slot: Slot, { uid, instance }: Extract<HostAction, { act: 'launch' }>): Promise<void> {
    const materials = this.#preparations.resultOf(instance.id);
    if (!materials) return;
    const restarts = slot.guest?.instance === instance.id ? this.#restarts.get(slot.guest)?.restarts : undefined;
    slot.launching = { instance: instance.id, restarts: restarts?.count };
    this.options.log.info({ uid, instance: instance.id, name: instance.launch.hostname }, 'launching a guest');
    const leaseEndsAt = (): number => this.#leases.get(instance.id) ?? 0;
    const { record, setup } = await launchGuest(
      this.folderOf(uid),
      { instance, materials, restarts, leaseEndsAt },
      this.options.machine,
    );
    slot.guest = this.#follow(uid, record, false, setup);
    // The next boot fetches its secrets anew.
    this.#preparations.forget(instance.id);
    const { config } = this.#desired?.assignments.find((each) => each.uid === uid) ?? {};
    if (config) slot.guest.link.configure(config);
    if (instance.leaseMs) slot.guest.extendLease(leaseEndsAt());
  }

  async #remove(uid: string): Promise<void> {
    await releaseGuest(this.folderOf(uid), this.options.machine);
    await rm(this.folderOf(uid), { recursive: true, force: true });
    this.#slots.delete(uid);
    this.options.log.info({ uid }, 'removed a guest');
  }

  #follow(uid: string, record: GuestRecord, adopted: boolean, setup?: Fields): Guest {
    // Pinning and clearing the RAM of a guest with GPUs takes minutes.
    const bootTimeoutMs = this.options.bootTimeoutMs * (record.launch.gpus.length > 0 ? 10 : 1);
    const release = (): Promise<void> => releaseGuest(this.folderOf(uid), this.options.machine);
    const log = this.options.log.child({ uid, instance: record.instance });
    const onError = (error: unknown): void => log.error({ cause: messageOf(error) }, 'trouble with a guest');
    const startedAt = performance.now();
    // In the same step as the end shows, or that would be reported, and the claim lost.
    const onEnd = (end: GuestState): void => {
      log.info({ phase: end.phase, reason: end.reason }, 'a guest ended');
      const restart = restartAfter(record.launch.restart, end, performance.now() - startedAt, record.restarts);
      if (!restart) return;
      this.#restarts.set(guest, { ...restart, at: performance.now() + restart.delayMs });
      setTimeout(onChange, restart.delayMs + 5).unref();
    };
    const onChange = (): void => this.#loop?.wake();
    const guest = new Guest(this.folderOf(uid), record, {
      adopted,
      setup,
      bootTimeoutMs,
      release,
      onError,
      onChange,
      onEnd,
    });
    if (adopted && !record.outcome) log.info('adopted a guest');
    guest.done.catch(onError);
    return guest;
  }
}
