import { WeftError } from '../resources/errors.js';
import type { GuestState } from '../resources/guest.js';
import { parseDuration } from '../resources/quantity.js';
import type { OpenSession } from '../resources/session.js';
import { DEFAULT_STOP_GRACE } from '../resources/template.js';
import { endProcess, isAlive, type ProcessId } from '../runtime/processes.js';
import { Notifier, pause, pollUntil, startLoop } from '../runtime/waiting.js';
import type { Channel, Fields, InitState } from './channel.js';
import { consoleTail, trimConsole } from './console-log.js';
import { type GuestRecord, writeGuestRecord } from './guest-record.js';
import { InitLink } from './init-link.js';
import { queryRunState } from './monitor.js';
import { lastComplaint, qemuLogTail, trimQemuLog } from './qemu-log.js';
import { ENDED_BY_ITSELF, extendLease, uptimeMs } from './watchdog.js';

/** It may have much to write to its disks. */
const POWEROFF_TIMEOUT_MS = 30_000;
const KILLED = 128 + 9;
const HEALTH_EVERY_MS = 5000;
const RECONNECT_TIMEOUT_MS = 30_000;

interface GuestOptions {
  bootTimeoutMs: number;
  /** Whether an earlier daemon launched it. */
  adopted: boolean;
  /** For the init of a guest that was just launched. */
  setup?: Fields | undefined;
  /** The connection to the init of a guest that was just resumed. */
  channel?: Channel | undefined;
  /** Called when the process is gone, and before that is shown. */
  release(): Promise<void>;
  onChange(): void;
  onEnd?(end: GuestState): void;
  /** Called between the end of the command and the power-off, while `link` can still open sessions. */
  afterCommand?(): Promise<void>;
  onError(error: unknown): void;
}

/** Follows one instance from boot, or from adoption, to the end of its process. */
export class Guest {
  readonly instance: string;
  /** Settles once the instance has ended, or has been let go. */
  readonly done: Promise<void>;
  readonly #changed = new Notifier();
  readonly #watching = new AbortController();
  readonly #since = performance.now();
  readonly link: InitLink;
  private readonly options: Omit<GuestOptions, 'setup'>;

  #graceMs = Number.POSITIVE_INFINITY;
  #trouble: string | undefined;
  #gone = false;
  #ranAt: number | undefined;
  #stopWanted = false;
  /** Counts up as a pause begins and as it ends. */
  #pauses = 0;
  #leaseEndsAt = Number.POSITIVE_INFINITY;
  #ended: GuestState | undefined;

  constructor(
    private readonly dir: string,
    readonly record: GuestRecord,
    { setup, ...options }: GuestOptions,
  ) {
    this.instance = record.instance;
    this.options = options;
    this.link = new InitLink(dir, setup, () => {
      if (this.#init?.say === 'running' || this.#init?.say === 'ready') this.#ranAt ??= performance.now();
      // Its daemon died before telling it what to run, and took the secrets along. Another instance takes its place.
      if (options.adopted && this.#init?.say === 'waiting') this.stop();
      this.#changed.notify();
    });
    this.#changed.listen(options.onChange);
    this.done = this.#follow().finally(() => this.detach());
  }

  /** Undefined while an adopted guest has not answered yet. An end is shown only once the process is gone. */
  get state(): GuestState | undefined {
    if (this.#ended) return this.#ended;
    if (this.#trouble) return { phase: 'unresponsive', reason: this.#trouble };
    if (this.#ranAt)
      return {
        phase: 'running',
        ready: this.#init?.say === 'ready',
        configRevision: this.link.configRevision,
        ...(this.record.snapshot === 'resumed' && { resumed: true }),
      };
    return this.#init || !this.options.adopted ? { phase: 'booting' } : undefined;
  }

  get commandRuns(): boolean {
    return !this.#gone && !this.#ended && (this.#init?.say === 'running' || this.#init?.say === 'ready');
  }

  get stopWanted(): boolean {
    return this.#stopWanted;
  }

  get ranForMs(): number {
    return performance.now() - (this.#ranAt ?? performance.now());
  }

  /** For users, who get no session once the command is over. */
  readonly openSession: OpenSession = (request, inputs, signal) =>
    this.commandRuns
      ? this.link.openSession(request, inputs, signal)
      : Promise.reject(new WeftError('conflict', 'the microVM is not running'));

  /** For `work` that pauses a snapshot's source. The guest runs on afterwards, or else at its next health check. */
  async whilePaused(work: () => Promise<void>): Promise<void> {
    this.#pauses++;
    try {
      await work();
    } finally {
      await queryRunState(this.dir, this.#watching.signal, true);
      this.#pauses++;
    }
  }

  /** SIGTERM to the command, a grace time, then power off. Asking again can shorten that time. */
  stop(graceMs = parseDuration(DEFAULT_STOP_GRACE)): void {
    if (graceMs >= this.#graceMs) return;
    this.#graceMs = graceMs;
    this.#stopWanted = true;
    this.#changed.notify();
  }

  /** `endsAt` is on the clock of `uptimeMs`. */
  extendLease(endsAt: number): void {
    this.#leaseEndsAt = endsAt;
    if (this.record.watchdog) extendLease(this.record.watchdog, endsAt);
  }

  /** Stops following, and leaves QEMU as it is. */
  detach(): void {
    this.#watching.abort();
  }

  get #init(): InitState | undefined {
    return this.link.state;
  }

  async #follow(): Promise<void> {
    const { process } = this.record;
    const { signal } = this.#watching;
    if (process) {
      this.link.keep(process, signal, this.options.channel).then(() => {
        this.#gone = !signal.aborted;
        this.#changed.notify();
      }, this.options.onError);
      // The daemon before may have died while it had the guest paused.
      const maybePaused = this.options.adopted && this.record.snapshot === 'source';
      void pause(maybePaused ? 0 : HEALTH_EVERY_MS, signal).then(() =>
        startLoop(() => this.#checkHealth(), { everyMs: HEALTH_EVERY_MS, signal, onError: this.options.onError }),
      );
    }
    const outcome = this.record.outcome ?? (await this.#awaitOutcome());
    if (signal.aborted) return;
    const { task } = this.record.launch;
    // A stop is not recorded: if it is still wanted, the desired state says so. A task's is, or the next daemon would
    // take the exit that it caused for the command's own.
    if ((task || outcome.phase !== 'stopped') && !this.record.outcome) {
      await writeGuestRecord(this.dir, { ...this.record, outcome }).catch(this.options.onError);
    }
    if (process && isAlive(process)) await this.#afterCommand().catch(this.options.onError);
    if (signal.aborted) return;
    if (process) await this.#powerOff(process);
    if (signal.aborted) return;
    await this.options.release().catch(this.options.onError);
    if (process) await trimConsole(this.dir).catch(() => {});
    this.#ended = outcome;
    this.options.onEnd?.(outcome);
    this.#changed.notify();
  }

  async #afterCommand(): Promise<void> {
    const { afterCommand, adopted } = this.options;
    if (!afterCommand) return;
    const { signal } = this.#watching;
    // One that was adopted with its outcome on record has not been connected to yet.
    if (adopted) await this.#changed.until(() => this.#gone || this.#init !== undefined, RECONNECT_TIMEOUT_MS, signal);
    if (!signal.aborted) await afterCommand();
  }

  async #awaitOutcome(): Promise<GuestState> {
    const { signal } = this.#watching;
    const { bootTimeoutMs, adopted } = this.options;
    const commandOver = (): boolean => this.#gone || this.#init?.say === 'exited' || this.#init?.say === 'failed';
    const settled = (): boolean => commandOver() || this.#stopWanted;
    const booted = await this.#changed.until(() => settled() || this.state?.phase === 'running', bootTimeoutMs, signal);
    if (!booted && !adopted) return this.#failure(`the guest did not boot within ${bootTimeoutMs / 1000} s`);
    // An adopted guest that is silent may hold a tenant's work, so it is shown and left alone.
    while (!settled() && !signal.aborted) await this.#changed.until(settled, 3_600_000, signal);

    if (adopted) await this.#changed.until(() => this.#gone || this.#init !== undefined, 2000, signal);
    // A command that had already ended keeps its outcome, or it would be run again.
    if (!commandOver()) return this.#stopCommand(commandOver);
    if (this.#init?.say === 'exited') {
      const exitCode = this.#init.code;
      const console =
        exitCode === 0 && !this.record.launch.serve
          ? undefined
          : (await consoleTail(this.dir, this.record.consoleOffset)).lines;
      return { phase: 'exited', exitCode, console };
    }
    if (this.#init?.say === 'failed') return this.#failure('the guest could not boot', this.#init.reason);
    // SIGTERM from outside is how a host that shuts down ends its guests.
    if (
      (await this.#wasFenced()) ||
      (await qemuLogTail(this.dir)).some((line) => line.includes('terminating on signal 15'))
    )
      return { phase: 'stopped' };
    if (this.#init || adopted) return this.#failure('the guest crashed, powered off or was killed');
    return this.#failure(
      'the guest could not boot',
      'it stopped before its init ran; the flavor may have too little RAM',
    );
  }

  async #stopCommand(isOver: () => boolean): Promise<GuestState> {
    const { signal } = this.#watching;
    const sentAt = uptimeMs();
    this.link.send('stop');
    // A stopping guest gets no more grants, and should sync its disk before the watchdog strikes.
    const leftMs = (): number => Math.min(sentAt + this.#graceMs, this.#leaseEndsAt - 2000) - uptimeMs();
    while (this.#init && !isOver() && leftMs() > 0 && !signal.aborted)
      await this.#changed.until(() => isOver() || leftMs() <= 0, Math.min(leftMs(), 1000), signal);
    // An init answers in order: had it started the command, it would have said so before it confirmed the stop.
    if (!this.#ranAt && this.#init?.say === 'exited' && this.options.adopted && this.record.launch.task)
      return { phase: 'stopped', neverRan: true };
    if (!this.#ranAt) return { phase: 'stopped' };
    return { phase: 'stopped', exitCode: this.#init?.say === 'exited' ? this.#init.code : KILLED };
  }

  /** Whether it went because its lease, or its watchdog, did. */
  async #wasFenced(): Promise<boolean> {
    const { watchdog } = this.record;
    if (!watchdog) return false;
    await pollUntil(() => !isAlive(watchdog), 5000, this.#watching.signal);
    return !(await qemuLogTail(this.dir)).includes(ENDED_BY_ITSELF);
  }

  /** The kernel's own words, or QEMU's, come before `likelyCause`. */
  async #failure(what: string, likelyCause?: string): Promise<GuestState> {
    const { lines, panic } = await consoleTail(this.dir, this.record.consoleOffset);
    const cause = panic ? `kernel panic: ${panic}` : ((await lastComplaint(this.dir)) ?? likelyCause);
    return { phase: 'failed', reason: cause ? `${what}: ${cause}` : what, console: lines };
  }

  async #powerOff(process: ProcessId): Promise<void> {
    const { signal } = this.#watching;
    if (this.options.adopted) await this.#changed.until(() => this.#gone || this.#init !== undefined, 2000, signal);
    this.link.send('poweroff');
    const patienceMs = this.#init?.say === 'waiting' ? POWEROFF_TIMEOUT_MS / 10 : POWEROFF_TIMEOUT_MS;
    if (this.#init) await pollUntil(() => !isAlive(process), patienceMs, signal);
    while (isAlive(process) && !signal.aborted) await endProcess(process, 0).catch(this.options.onError);
  }

  async #checkHealth(): Promise<void> {
    const { signal } = this.#watching;
    const pauses = this.#pauses;
    if (pauses % 2 === 1) return;
    const { process, snapshot } = this.record;
    // Never across the start of a pause: a guest that ran on in the middle would tear its snapshot.
    const unpause = snapshot === 'source' && (this.options.adopted || pauses > 0);
    const runState = await queryRunState(this.dir, signal, unpause);
    if (signal.aborted || pauses !== this.#pauses || !process || !isAlive(process)) return;
    let trouble: string | undefined;
    if (runState === undefined) trouble = 'QEMU is alive, but its monitor does not answer';
    else if (runState !== 'running') trouble = `QEMU is in the state "${runState}"`;
    else if (this.options.adopted && !this.#init && performance.now() - this.#since >= HEALTH_EVERY_MS / 2)
      trouble = "the guest's init does not answer";
    if (trouble !== this.#trouble) {
      this.#trouble = trouble;
      this.#changed.notify();
    }
    await Promise.all([trimConsole(this.dir), trimQemuLog(this.dir)]);
  }
}
