import { rm } from 'node:fs/promises';
import { availableParallelism } from 'node:os';
import { join } from 'node:path';
import { messageOf } from '../resources/errors.js';
import {
  type DesiredState,
  type GuestReport,
  type GuestState,
  type HeldState,
  hasEnded,
  type Instance,
  type Launch,
  sourcesOf,
  weightsKeyOf,
} from '../resources/guest.js';
import type { ImageSource } from '../resources/image-source.js';
import type { Running } from '../runtime/teardown.js';
import { type Loop, Notifier, startLoop } from '../runtime/waiting.js';
import { Guest } from '../vmm/guest.js';
import { guestsFolder, listGuestUids, readGuestRecord } from '../vmm/guest-record.js';
import { releaseGuest } from '../vmm/launch.js';
import { guestFiles } from '../vmm/qemu-args.js';
import { DesiredCopy } from './desired-copy.js';
import { heldState } from './held.js';
import { Leases } from './leases.js';
import { takeOver } from './left-behind.js';
import { dueToBoot, type Holding, type HostAction, planHost, reportOn } from './plan.js';
import { foldersBefore, releaseLeads } from './pods.js';
import { Preparations, type Sources } from './preparations.js';
import type { ReplicaGate, ReplicaSource, RunningReplica } from './replica-source.js';
import { type Restart, restartAfter } from './restarts.js';
import { type SnapshotOptions, SnapshotStarts, type Started } from './snapshot-starts.js';
import { TaskWatch } from './task-watch.js';

interface GuestsOptions extends SnapshotOptions {
  sources: Sources;
}

interface Slot {
  guest?: Guest;
  /** The instance that is being launched. */
  launching?: { instance: string; restarts: number | undefined; resuming: boolean };
  /** A launch or a removal that is under way. */
  work?: Promise<void>;
}

/** Makes this host match its desired state. Stopping this leaves every guest running. */
export class Guests implements Running, ReplicaSource {
  /** Fires when `report` may have changed. */
  readonly changed = new Notifier();
  readonly #slots = new Map<string, Slot>();
  readonly #stopping: AbortController;
  readonly #snapshots: SnapshotStarts;
  readonly #leases = new Leases();
  readonly #desired: DesiredCopy;
  /** Of guests that have ended. `at` is on the clock of `performance.now`. */
  readonly #restarts = new WeakMap<Guest, Restart & { at: number }>();
  readonly #preparations: Preparations;
  #loop: Loop | undefined;
  #gate: ReplicaGate | undefined;
  readonly #tasks = new WeakMap<Guest, TaskWatch>();

  private constructor(
    private readonly options: GuestsOptions,
    snapshots: SnapshotStarts,
    stopping: AbortController,
  ) {
    this.#snapshots = snapshots;
    this.#stopping = stopping;
    this.#desired = new DesiredCopy(options.machine.dir, options.log);
    this.#preparations = new Preparations(options.sources, () => this.#loop?.wake());
  }

  /** Adopts the guests that are running, and carries on from the desired state on disk. */
  static async open(options: GuestsOptions): Promise<Guests> {
    const stopping = new AbortController();
    const guests = new Guests(options, await SnapshotStarts.open(options, stopping.signal), stopping);
    await guests.#desired.load();
    const uids = await listGuestUids(options.machine.dir);
    const records = await Promise.all(uids.map((uid) => readGuestRecord(guests.folderOf(uid))));
    for (const [index, uid] of uids.entries()) {
      const record = await takeOver(guests.folderOf(uid), records[index], options.machine);
      guests.#slots.set(uid, record ? { guest: guests.#follow(uid, { record }, true) } : {});
    }
    const onError = (error: unknown): void => options.log.error({ err: error }, 'cannot apply the desired state');
    guests.#loop = startLoop(() => guests.#reconcile(), { everyMs: 5000, signal: guests.#stopping.signal, onError });
    return guests;
  }

  folderOf(uid: string): string {
    return join(guestsFolder(this.options.machine.dir), uid);
  }

  want(desired: DesiredState): void {
    this.#desired.receive(desired);
    this.#loop?.wake();
  }

  grant(sentAtMs: number, granted: readonly string[]): void {
    const leased = this.#desired.latest.flatMap(({ uid, instance }) =>
      instance?.leaseMs ? [{ uid, ...instance }] : [],
    );
    this.#leases.renew(leased, sentAtMs, granted);
    for (const { uid, id } of leased) {
      const guest = this.find(uid, id);
      if (!guest || this.#restarts.has(guest)) this.#loop?.wake();
      else if (granted.includes(id)) guest.extendLease(this.#leases.endOf(id));
    }
  }

  holdings(): Holding[] {
    return [...this.#slots].map(([uid, { guest, launching }]): Holding => {
      if (launching) {
        const { instance, restarts, resuming } = launching;
        return { uid, instance, resuming, state: { phase: 'booting', restarts } };
      }
      const state = guest?.state && { ...this.#shown(guest, guest.state), restarts: guest.record.restarts?.count };
      const restart = guest && this.#restarts.get(guest);
      return {
        uid,
        instance: guest?.instance,
        state,
        kernelUp: guest?.link.state !== undefined || guest?.record.snapshot === 'resumed',
        restart: restart && { delayMs: restart.delayMs, due: restart.at <= performance.now() },
      };
    });
  }

  report(): GuestReport[] {
    return reportOn(this.#desired.applied ?? [], this.holdings()).map((report) => {
      const reason = this.#preparations.reasonOf(report.instance ?? '');
      return reason ? { ...report, state: { ...report.state, reason } } : report;
    });
  }

  held(): HeldState {
    const records = new Map([...this.#slots].map(([uid, { guest }]) => [uid, guest?.record]));
    return heldState(this.#desired.revision, this.#desired.latest, records);
  }

  find(uid: string, instance: string): Guest | undefined {
    const guest = this.#slots.get(uid)?.guest;
    return guest?.instance === instance ? guest : undefined;
  }

  replicas(): RunningReplica[] {
    return (this.#desired.applied ?? []).flatMap(({ uid, instance, serving, remove }) => {
      const guest = instance && this.find(uid, instance.id);
      const { serve } = instance?.launch ?? {};
      const { reach } = guest?.record ?? {};
      if (!instance || !serve || !serving || !reach || !guest?.commandRuns) return [];
      const listening = guest.link.state?.say === 'ready';
      return [{ instance: instance.id, serve, serving, reach, listening, stopping: remove || instance.stop }];
    });
  }

  async beforeFirstCall(instance: string): Promise<void> {
    const guest = [...this.#slots.values()].find((slot) => slot.guest?.instance === instance)?.guest;
    if (!guest) return;
    this.#snapshots.noteHealthy(guest);
    await this.#snapshots.take(guest);
  }

  setGate(gate: ReplicaGate): void {
    this.#gate = gate;
    gate.changed.listen(() => this.#loop?.wake());
  }

  imagesInUse(): ImageSource[] {
    return this.#launches().flatMap(sourcesOf);
  }

  weightsInUse(): string[] {
    return this.#launches().flatMap((launch) => weightsKeyOf(launch) ?? []);
  }

  #launches(): Launch[] {
    const assigned = this.#desired.applied?.map(({ instance }) => instance?.launch) ?? [];
    const running = [...this.#slots.values()].map(({ guest }) =>
      guest?.state && hasEnded(guest.state) ? undefined : guest?.record.launch,
    );
    return [...assigned, ...running].flatMap((launch) => launch ?? []);
  }

  /** Whether the microVM's console may still get more output. */
  isActive(uid: string): boolean {
    const assignments = this.#desired.latest.filter((each) => each.uid === uid);
    const [report] = reportOn(assignments, this.holdings());
    return assignments[0]?.instance !== undefined && !(report && hasEnded(report.state));
  }

  async stop(): Promise<void> {
    this.#stopping.abort();
    await this.#loop?.done;
    this.#preparations.keep([]);
    await Promise.all([...this.#slots.values()].map(({ work }) => work));
    await this.#snapshots.stop();
    for (const { guest } of this.#slots.values()) guest?.detach();
  }

  #shown(guest: Guest, state: GuestState): GuestState {
    if (state.phase !== 'running') return state;
    if (guest.record.launch.serve) return { ...state, ready: false, ...this.#gate?.healthOf(guest.instance) };
    return { ...state, progress: this.#tasks.get(guest)?.progress };
  }

  async #reconcile(): Promise<void> {
    await this.#desired.catchUp();
    const assignments = this.#desired.applied;
    if (!assignments) return;
    this.#snapshots.keep(this.#desired.snapshots);
    for (const { guest } of this.#slots.values())
      if (guest?.record.snapshot === 'resumed' && this.#gate?.healthOf(guest.instance)?.ready)
        this.#snapshots.noteHealthy(guest);
    // Emulated boots that share a core would all miss their deadline together.
    const mostBooting = availableParallelism() * (this.options.machine.accelerator.kind === 'kvm' ? 4 : 1);
    this.#preparations.keep(dueToBoot(assignments, this.holdings()).map(({ instance }) => instance));
    const mayBoot = (instance: Instance): boolean =>
      this.#preparations.resultOf(instance.id) !== undefined &&
      this.#leases.allows(instance) &&
      foldersBefore(this.#slots, instance.launch) !== undefined;
    const resumes = ({ launch }: Instance): boolean => this.#snapshots.resumes(launch);
    for (const action of planHost(assignments, this.holdings(), mostBooting, mayBoot, resumes)) this.#begin(action);
    for (const { uid, instance, config } of assignments)
      if (instance && config) this.find(uid, instance.id)?.link.configure(config);
    releaseLeads(this.#slots);
    this.changed.notify();
  }

  #begin(action: HostAction): void {
    const slot = this.#slots.get(action.uid) ?? {};
    this.#slots.set(action.uid, slot);
    if (slot.work) return;
    if (action.act === 'stop') {
      const { guest } = slot;
      const watch = guest && this.#tasks.get(guest);
      if (watch) {
        const { remove = true, forced } = this.#desired.applied?.find(({ uid }) => uid === action.uid) ?? {};
        if (remove || forced) watch.abandon();
      }
      const drains = guest?.record.launch.serve && guest.commandRuns && action.graceMs !== 0;
      if (!drains || (this.#gate?.mayStop(guest.instance) ?? true)) guest?.stop(action.graceMs);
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
    if ('pod' in materials && materials.pod) materials.pod.earlier = foldersBefore(this.#slots, instance.launch) ?? [];
    const restarts = slot.guest?.instance === instance.id ? this.#restarts.get(slot.guest)?.restarts : undefined;
    slot.launching = {
      instance: instance.id,
      restarts: restarts?.count,
      resuming: this.#snapshots.resumes(instance.launch),
    };
    this.options.log.info({ uid, instance: instance.id, name: instance.launch.hostname }, 'launching a guest');
    const leaseEndsAt = (): number => this.#leases.endOf(instance.id);
    const started = await this.#snapshots.launch(this.folderOf(uid), { instance, materials, restarts, leaseEndsAt });
    // Its snapshot is gone now, so it boots when its turn comes.
    if (!started) return;
    slot.guest = this.#follow(uid, started, false);
    // The next boot fetches its secrets anew.
    this.#preparations.forget(instance.id);
    const { config } = this.#desired.applied?.find((each) => each.uid === uid) ?? {};
    if (config) slot.guest.link.configure(config);
    if (instance.leaseMs) slot.guest.extendLease(leaseEndsAt());
  }

  async #remove(uid: string): Promise<void> {
    await releaseGuest(this.folderOf(uid), this.options.machine);
    await rm(this.folderOf(uid), { recursive: true, force: true });
    this.#slots.delete(uid);
    this.options.log.info({ uid }, 'removed a guest');
  }

  #follow(uid: string, { record, setup, channel }: Started, adopted: boolean): Guest {
    // Pinning and clearing the RAM of a guest with GPUs takes minutes.
    const bootTimeoutMs = this.options.bootTimeoutMs * (record.launch.gpus.length > 0 ? 10 : 1);
    const release = async (): Promise<void> => {
      await releaseGuest(this.folderOf(uid), this.options.machine);
      // A task never boots from it again, and its results take over the room that the claim holds.
      if (record.launch.task) await rm(join(this.folderOf(uid), guestFiles.scratch), { force: true });
    };
    const log = this.options.log.child({ uid, instance: record.instance });
    const onError = (error: unknown): void => log.error({ cause: messageOf(error) }, 'trouble with a guest');

    // In the same step as the end shows, or that would be reported, and the claim lost.
    const onEnd = (end: GuestState): void => {
      log.info({ phase: end.phase, reason: end.reason }, 'a guest ended');
      const { serve, task } = record.launch;
      const hadItsChance = end.phase !== 'stopped' || guest.ranForMs > 2 * (serve?.healthTimeoutMs ?? 0);
      this.#snapshots.noteEnd(guest, hadItsChance).catch(onError);
      const restart = restartAfter(task ? 'never' : record.launch.restart, end, guest.ranForMs, record.restarts);
      if (!restart) return;
      this.#restarts.set(guest, { ...restart, at: performance.now() + restart.delayMs });
      setTimeout(onChange, restart.delayMs + 5).unref();
    };
    const onChange = (): void => this.#loop?.wake();
    const guest = new Guest(this.folderOf(uid), record, {
      adopted,
      setup,
      channel,
      bootTimeoutMs,
      release,
      onError,
      onChange,
      onEnd,
      ...(record.launch.task && { afterCommand: async () => this.#tasks.get(guest)?.collect() }),
    });
    if (record.launch.task)
      this.#tasks.set(
        guest,
        new TaskWatch(this.folderOf(uid), guest, { log, signal: this.#stopping.signal, onChange }),
      );
    if (adopted && !record.outcome) log.info('adopted a guest');
    guest.done.catch(onError);
    return guest;
  }
}
