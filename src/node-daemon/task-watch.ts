import { Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { z } from 'zod';
import { messageOf } from '../resources/errors.js';
import { hasEnded, taskFolders } from '../resources/guest.js';
import { MiB } from '../resources/quantity.js';
import { PROGRESS_FILE } from '../resources/task.js';
import type { Log } from '../runtime/log.js';
import { pause } from '../runtime/waiting.js';
import { printable } from '../vmm/channel.js';
import type { Guest } from '../vmm/guest.js';
import { hasResults, saveResults } from './task-results.js';

/** Each change is a write to etcd. */
const PROGRESS_EVERY_MS = 5000;
const PROGRESS_BYTES = 16 * 1024;
const PROGRESS_TIMEOUT_MS = 20_000;

/** And two seconds for each Mi that has come, so a guest cannot put off its end by sending slowly. */
const RESULTS_TIMEOUT_MS = 60_000;

/** What is left of the command must neither outlive its grace time nor change files under tar. */
const TAKE_RESULTS = 'kill -KILL -1 2>/dev/null; exec tar -c -C "$0" .';

const progressSchema = z.object({ percentComplete: z.number().min(0).max(100) });

/** Undefined for anything else, such as a file that is half written. */
export function parseProgress(content: string): number | undefined {
  try {
    return Math.floor(progressSchema.parse(JSON.parse(content)).percentComplete);
  } catch {
    return undefined;
  }
}

/** Follows the progress of one task's guest, and takes its results before it powers off. */
export class TaskWatch {
  progress: number | undefined;
  readonly #abandoned = new AbortController();

  constructor(
    private readonly dir: string,
    private readonly guest: Guest,
    private readonly options: { log: Log; signal: AbortSignal; onChange(): void },
  ) {
    void this.#follow();
  }

  /** Called once the command is over and that is on disk. A daemon that adopts the guest calls it again. */
  async collect(): Promise<void> {
    const { dir, guest } = this;
    const { signal } = this.options;
    if (await hasResults(dir)) return;

    const tar = this.#run(['sh', '-c', TAKE_RESULTS, taskFolders.results], RESULTS_TIMEOUT_MS, 2000 / MiB);
    const { task, scratchBytes } = guest.record.launch;
    // A sparse file makes a tar that is larger than the disk that it came from.
    await saveResults(dir, tar, Math.min(task?.resultsBytes ?? 0, scratchBytes), signal);
    // Otherwise the guest might be powered off before it is let go, and the next daemon find nothing.
    if (signal.aborted) guest.detach();
  }

  /** Takes no more of the results, so that the guest can go at once. */
  abandon(): void {
    this.#abandoned.abort();
  }

  async #follow(): Promise<void> {
    const { guest } = this;
    const { signal } = this.options;
    for (let reads = 0; !signal.aborted && !(guest.state && hasEnded(guest.state)); ) {
      await pause(Math.min(PROGRESS_EVERY_MS, 1000 * 2 ** reads), signal);
      if (!guest.commandRuns || signal.aborted) continue;
      await this.#readProgress();
      reads++;
    }
  }

  async #readProgress(): Promise<void> {
    const read = this.#run(
      ['head', '-c', String(PROGRESS_BYTES), PROGRESS_FILE],
      PROGRESS_TIMEOUT_MS,
      0,
      PROGRESS_BYTES,
    );
    const progress = await text(read).then(parseProgress, (error) =>
      this.options.log.trace({ cause: messageOf(error) }, 'no progress to read'),
    );
    if (progress === undefined || progress === this.progress) return;
    this.progress = progress;
    this.options.onChange();
  }

  /** The stdout of a tool of the built-in busybox. Throws if that fails. */
  async *#run(
    command: string[],
    timeoutMs: number,
    msPerByte: number,
    mostBytes = Number.POSITIVE_INFINITY,
  ): AsyncGenerator<Uint8Array> {
    const { signal } = this.options;
    const abandoned = this.#abandoned.signal;
    const over = new AbortController();
    const hangUp = (): void => over.abort();
    const began = performance.now();
    let bytes = 0;
    let complaint = '';
    const isLate = (): boolean => performance.now() - began > timeoutMs + bytes * msPerByte;
    const timer = setInterval(() => isLate() && hangUp(), 1000);
    signal.addEventListener('abort', hangUp);
    abandoned.addEventListener('abort', hangUp);
    try {
      signal.throwIfAborted();
      abandoned.throwIfAborted();
      const exec = { command, builtin: true, user: '0:0', workdir: '/' };
      const outputs = await this.guest.link.openSession({ exec }, Readable.from([{ eof: true }]), over.signal);
      for await (const { stdout, stderr, exitCode } of outputs) {
        bytes += stdout?.length ?? 0;
        if (bytes > mostBytes) throw new Error('the guest sent too much');
        if (stdout) yield stdout;
        if (stderr && complaint.length < 300) complaint += Buffer.from(stderr).toString('latin1');
        if (exitCode) throw new Error(printable(complaint.trim()) || `${command[0]} exited with code ${exitCode}`);
      }
      over.signal.throwIfAborted();
    } catch (error) {
      if (abandoned.aborted) throw new Error('the guest was stopped by force');
      throw isLate() ? new Error('the guest took too long to send them') : error;
    } finally {
      clearInterval(timer);
      signal.removeEventListener('abort', hangUp);
      abandoned.removeEventListener('abort', hangUp);
      hangUp();
    }
  }
}
