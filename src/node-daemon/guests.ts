import { rm } from 'node:fs/promises';
import { availableParallelism } from 'node:os';
import { join } from 'node:path';
import { messageOf } from '../resources/errors.js';
import { type DesiredState, desiredStateSchema, type GuestReport, hasEnded } from '../resources/guest.js';
import { readState, writeState } from '../runtime/files.js';
import type { Log } from '../runtime/log.js';
import { isAlive } from '../runtime/processes.js';
import type { Running } from '../runtime/teardown.js';
import { type Loop, Notifier, startLoop } from '../runtime/waiting.js';
import { endedByItself } from '../vmm/console-log.js';
import { Guest } from '../vmm/guest.js';
import { type GuestRecord, guestsFolder, listGuestUids, readGuestRecord } from '../vmm/guest-record.js';
import { launchGuest, type Machine } from '../vmm/launch.js';
import { uptimeMs } from '../vmm/watchdog.js';
import { type Holding, type HostAction, planHost, reportOn } from './plan.js';

export interface GuestsOptions {
  dir: string;
  machine: Machine;
  bootTimeoutMs: number;
  log: Log;
}

interface Slot {
  guest?: Guest;
  /** The instance that is being launched. */
  launching?: string;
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
  #loop: Loop | undefined;
  #desired: DesiredState | undefined;
  #received: DesiredState | undefined;

  private constructor(private readonly options: GuestsOptions) {}

  /** Adopts the guests that are running, and carries on from the desired state on disk. */
  static async open(options: GuestsOptions): Promise<Guests> {
    const guests = new Guests(options);
    guests.#desired = await readState(guests.#desiredFile, desiredStateSchema);
    const uids = await listGuestUids(options.dir);
    const records = await Promise.all(uids.map((uid) => readGuestRecord(guests.folderOf(uid))));
    for (const [index, uid] of uids.entries()) {
      const record = records[index];
      // One that vanished without a word went down with its host. It is launched again if it is still wanted.
      const known =
        record &&
        (record.outcome ||
          (record.process && isAlive(record.process)) ||
          (await endedByItself(guests.folderOf(uid), record.consoleOffset)));
      if (!known) await options.machine.passthrough.release(guests.folderOf(uid));
      guests.#slots.set(uid, known ? { guest: guests.#follow(uid, record, true) } : {});
    }
    const onError = (error: unknown): void => options.log.error({ err: error }, 'cannot apply the desired state');
    guests.#loop = startLoop(() => guests.#reconcile(), { everyMs: 5000, signal: guests.#stopping.signal, onError });
    return guests;
  }

  folderOf(uid: string): string {
    return join(guestsFolder(this.options.dir), uid);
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
    return [...this.#slots].map(([uid, { guest, launching }]) =>
      launching
        ? { uid, instance: launching, state: { phase: 'booting' } }
        : { uid, instance: guest?.instance, state: guest?.state },
    );
  }

  report(): GuestReport[] {
    return reportOn(this.#desired?.assignments ?? [], this.holdings());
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
    await Promise.all([...this.#slots.values()].map(({ work }) => work));
    for (const { guest } of this.#slots.values()) guest?.detach();
  }

  get #desiredFile(): string {
    return join(this.options.dir, 'desired.json');
  }

  async #reconcile(): Promise<void> {
    const received = this.#received;
    if (received && received !== this.#desired) {
      // On disk first, so that a restart cannot launch what was reported as stopped. With no copy, it launches nothing.
      await writeState(this.#desiredFile, received).catch(async (error) => {
        this.options.log.error({ cause: messageOf(error) }, 'cannot save the desired state');
        await rm(this.#desiredFile, { force: true });
      });
      this.#desired = received;
    }
    if (!this.#desired) return;
    // Emulated boots that share a core would all miss their deadline together.
    const mostBooting = availableParallelism() * (this.options.machine.accelerator.kind === 'kvm' ? 4 : 1);
    const isGranted = (instance: string): boolean => (this.#leases.get(instance) ?? 0) > uptimeMs();
    for (const action of planHost(this.#desired.assignments, this.holdings(), mostBooting, isGranted))
      this.#begin(action);
    this.changed.notify();
  }

  #begin(action: HostAction): void {
    const slot = this.#slots.get(action.uid) ?? {};
    this.#slots.set(action.uid, slot);
    if (slot.work) return;
    if (action.act === 'stop') {
      slot.guest?.stop();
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
    slot.launching = instance.id;
    this.options.log.info({ uid, instance: instance.id, name: instance.launch.hostname }, 'launching a guest');
    const leaseEndsAt = (): number => this.#leases.get(instance.id) ?? 0;
    slot.guest = this.#follow(
      uid,
      await launchGuest(this.folderOf(uid), instance, this.options.machine, leaseEndsAt),
      false,
    );
    if (instance.leaseMs) slot.guest.extendLease(leaseEndsAt());
  }

  async #remove(uid: string): Promise<void> {
    await this.options.machine.passthrough.release(this.folderOf(uid));
    await rm(this.folderOf(uid), { recursive: true, force: true });
    this.#slots.delete(uid);
    this.options.log.info({ uid }, 'removed a guest');
  }

  #follow(uid: string, record: GuestRecord, adopted: boolean): Guest {
    // Pinning and clearing the RAM of a guest with GPUs takes minutes.
    const bootTimeoutMs = this.options.bootTimeoutMs * (record.launch.gpus.length > 0 ? 10 : 1);
    const release = (): Promise<void> => this.options.machine.passthrough.release(this.folderOf(uid));
    const log = this.options.log.child({ uid, instance: record.instance });
    const onError = (error: unknown): void => log.error({ cause: messageOf(error) }, 'trouble with a guest');
    const guest = new Guest(this.folderOf(uid), record, {
      adopted,
      bootTimeoutMs,
      release,
      onError,
      onChange: () => this.#loop?.wake(),
    });
    if (adopted && !record.outcome) log.info('adopted a guest');
    guest.done.then(
      () =>
        guest.state &&
        hasEnded(guest.state) &&
        log.info({ phase: guest.state.phase, reason: guest.state.reason }, 'a guest ended'),
      onError,
    );
    return guest;
  }
}
