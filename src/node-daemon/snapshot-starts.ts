import { readFile } from 'node:fs/promises';
import { messageOf, WeftError } from '../resources/errors.js';
import type { Launch } from '../resources/guest.js';
import { MiB } from '../resources/quantity.js';
import type { Log } from '../runtime/log.js';
import { endProcess } from '../runtime/processes.js';
import type { Channel } from '../vmm/channel.js';
import type { Guest } from '../vmm/guest.js';
import { type GuestRecord, writeGuestRecord } from '../vmm/guest-record.js';
import { type Boot, type Launched, launchGuest, type Machine, releaseGuest } from '../vmm/launch.js';
import { resumeGuest } from '../vmm/resume.js';
import { bindingOf, describeMachine, snapshotKeyOf } from '../vmm/snapshot-binding.js';
import { saveGuest, snapshotBytes } from '../vmm/snapshot-source.js';
import { filesOf, flawOf, type Snapshot, SnapshotStore } from '../vmm/snapshot-store.js';
import { StateSocket } from '../vmm/state-socket.js';
import { extendLease } from '../vmm/watchdog.js';

/** After so many snapshots in a row that did not work, a key's replicas only boot. */
const MOST_FAILURES = 3;

export interface SnapshotOptions {
  machine: Machine;
  bootTimeoutMs: number;
  /** The disk that all snapshots may take. Default: a twentieth of the node's file system. */
  snapshotBytes?: number;
  log: Log;
}

export interface Started extends Launched {
  channel?: Channel;
}

interface Source {
  dir: string;
  socket: StateSocket;
  key: string;
  binding: string;
  bridged: boolean;
}

/** RAM is copied, at 50Mi a second on a slow disk. */
function patienceMs({ ramBytes }: Launch): number {
  return 15_000 + (ramBytes / (50 * MiB)) * 1000;
}

/** One that was told to stop would hand that on to its clones. */
function isSound({ commandRuns, stopWanted }: Guest): boolean {
  return commandRuns && !stopWanted;
}

/** Launches guests, from a snapshot where there is one, and takes the snapshots. */
export class SnapshotStarts {
  /** The guests of which a snapshot may yet be taken. */
  readonly #sources = new Map<GuestRecord, Source>();
  /** The clones that have not been healthy yet. */
  readonly #unproven = new WeakMap<GuestRecord, Snapshot>();
  /** By key. */
  readonly #taking = new Map<string, Promise<void>>();
  readonly #failures = new Map<string, number>();
  #wanted = new Set<string>();
  #machine: string | undefined;

  private constructor(
    private readonly options: SnapshotOptions,
    private readonly store: SnapshotStore,
    private readonly signal: AbortSignal,
  ) {}

  static async open(options: SnapshotOptions, signal: AbortSignal): Promise<SnapshotStarts> {
    return new SnapshotStarts(options, await SnapshotStore.open(options.machine.dir, options.snapshotBytes), signal);
  }

  /** Deletes all others. */
  keep(keys: readonly string[]): void {
    this.#wanted = new Set(keys);
    for (const key of this.#failures.keys()) if (!this.#wanted.has(key)) this.#failures.delete(key);
    for (const each of this.store.list())
      if (!this.#wanted.has(each.key)) this.#discard(each, 'it is no longer wanted');
  }

  resumes(launch: Launch): boolean {
    return this.store.has(snapshotKeyOf(launch) ?? '');
  }

  /** Undefined if its snapshot did not work. Then nothing runs, and the instance is to be launched again. */
  async launch(dir: string, boot: Boot): Promise<Started | undefined> {
    const { machine } = this.options;
    const { instance, materials } = boot;
    const key = snapshotKeyOf(instance.launch);
    if (!key || !this.#isWanted(key) || materials instanceof Error) return launchGuest(dir, boot, machine);
    const snapshot = this.store.use(key);
    let binding: string;
    let socket: StateSocket;
    try {
      this.#machine ??= await describeMachine(machine);
      binding = await bindingOf(this.#machine, instance.launch, materials);
      socket = await StateSocket.open(dir);
    } catch (error) {
      this.options.log.warn({ snapshot: key, cause: messageOf(error) }, 'cannot use snapshots');
      return launchGuest(dir, boot, machine);
    }
    if (snapshot) return this.#resume(dir, boot, snapshot, binding, socket).finally(() => socket.close());
    let launched: Launched | undefined;
    try {
      launched = await launchGuest(dir, { ...boot, snapshot: { as: 'source' } }, machine);
      return launched;
    } finally {
      if (!launched?.link) await socket.close();
      else this.#sources.set(launched.record, { dir, socket, key, binding, bridged: launched.link.tap !== undefined });
    }
  }

  /** Returns once the guest runs again, while the snapshot still goes to the disk. A guest has only this one chance. */
  async take(guest: Guest): Promise<void> {
    const source = this.#sources.get(guest.record);
    if (!source) return;
    this.#sources.delete(guest.record);
    const { key, socket } = source;
    if (!this.#isWanted(key) || this.store.has(key) || this.#taking.has(key) || !isSound(guest)) return socket.close();
    const log = this.options.log.child({ snapshot: key, instance: guest.instance });
    const began = performance.now();
    const saved = this.#save(guest, source);
    const stored = saved.then(async (dir) => {
      const ms = Math.round(performance.now() - began);
      await this.store.commit(dir, source).catch(async (error) => {
        await this.store.abandon(dir);
        throw error;
      });
      log.info({ ms }, 'took a snapshot');
    });
    const done = stored
      .catch((error) => {
        this.#countFailure(key);
        log.warn({ cause: messageOf(error) }, 'cannot take a snapshot');
      })
      .finally(() => {
        this.#taking.delete(key);
        this.keep([...this.#wanted]);
      });
    this.#taking.set(key, done);
    await saved.catch(() => {});
  }

  noteHealthy({ record }: Guest): void {
    const snapshot = this.#unproven.get(record);
    if (snapshot && this.#unproven.delete(record)) this.#failures.delete(snapshot.key);
  }

  /** `atFault` unless it was stopped before it had a fair chance to get healthy. */
  async noteEnd({ record }: Guest, atFault: boolean): Promise<void> {
    const snapshot = this.#unproven.get(record);
    if (snapshot && atFault) this.#condemn(snapshot, 'a replica that started from it never got healthy');
    const source = this.#sources.get(record);
    this.#sources.delete(record);
    await source?.socket.close();
  }

  /** Call once the signal has aborted, and no launch is under way. */
  async stop(): Promise<void> {
    await Promise.all([...this.#taking.values(), ...[...this.#sources.values()].map(({ socket }) => socket.close())]);
  }

  #isWanted(key: string): boolean {
    return this.#wanted.has(key) && (this.#failures.get(key) ?? 0) < MOST_FAILURES;
  }

  #countFailure(key: string): void {
    this.#failures.set(key, (this.#failures.get(key) ?? 0) + 1);
  }

  #discard(snapshot: Snapshot, why: string, level: 'info' | 'warn' = 'info'): void {
    const log = this.options.log.child({ snapshot: snapshot.key });
    log[level]({ why }, 'discarding a snapshot');
    this.store.discard(snapshot).catch((error) => log.error({ cause: messageOf(error) }, 'cannot delete a snapshot'));
  }

  #condemn(snapshot: Snapshot, why: string): void {
    if (!this.store.list().includes(snapshot)) return;
    this.#countFailure(snapshot.key);
    this.#discard(snapshot, why, 'warn');
  }

  /** Gives the folder that it filled. */
  async #save(guest: Guest, { dir, socket }: Source): Promise<string> {
    const { record } = guest;
    const giveUp = new AbortController();
    const abort = (): void => giveUp.abort();
    const timer = setTimeout(abort, 2 * patienceMs(record.launch));
    this.signal.addEventListener('abort', abort);
    let into: string | undefined;
    try {
      this.signal.throwIfAborted();
      into = await this.store.begin(await snapshotBytes(dir, record));
      const files = filesOf(into);
      // Closed first, so that a save that hangs fails, and QEMU lets the guest run.
      await guest.whilePaused(() => saveGuest(dir, record, socket, files, giveUp.signal).finally(() => socket.close()));
      if (!isSound(guest)) throw new WeftError('conflict', 'the guest was stopping');
      return into;
    } catch (error) {
      await socket.close();
      if (into) await this.store.abandon(into);
      throw error;
    } finally {
      clearTimeout(timer);
      this.signal.removeEventListener('abort', abort);
    }
  }

  async #resume(
    dir: string,
    boot: Boot,
    snapshot: Snapshot,
    binding: string,
    socket: StateSocket,
  ): Promise<Started | undefined> {
    const { machine, bootTimeoutMs } = this.options;
    const files = filesOf(snapshot.dir);
    const state = await readFile(files.state).catch(() => undefined);
    const flaw = await flawOf(snapshot, binding);
    if (flaw || !state) {
      this.#discard(snapshot, flaw ?? 'its device state cannot be read');
      return undefined;
    }
    socket.offer(state);
    const { record, link } = await launchGuest(dir, { ...boot, snapshot: { as: 'clone', of: files } }, machine);
    // Its lease ran out, which says nothing of the snapshot.
    if (record.outcome?.phase === 'stopped') return { record };
    const { process, watchdog, launch } = record;
    const renewing = watchdog && setInterval(() => extendLease(watchdog, boot.leaseEndsAt()), 500);
    let channel: Channel | undefined;
    try {
      if (!link) throw new WeftError('environment', record.outcome?.reason ?? 'cannot launch');
      if (snapshot.bridged !== (link.tap !== undefined))
        throw new WeftError('environment', 'the network mode has changed');
      channel = await resumeGuest(dir, record, link, Math.min(bootTimeoutMs, patienceMs(launch)), this.signal);
      record.snapshot = 'resumed';
      await writeGuestRecord(dir, record);
      this.#unproven.set(record, snapshot);
      return { record, channel };
    } catch (error) {
      channel?.close();
      if (!this.signal.aborted) this.#condemn(snapshot, `a restore failed: ${messageOf(error)}`);
      if (process) await endProcess(process, 0);
      await releaseGuest(dir, machine);
      return undefined;
    } finally {
      clearInterval(renewing);
    }
  }
}
