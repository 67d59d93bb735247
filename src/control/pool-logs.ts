// The consoles of a pool's replicas, read from their hosts.

import { once } from 'node:events';
import { PassThrough } from 'node:stream';
import type { View } from '../raft-view/view.js';
import { codeOf, messageOf } from '../resources/errors.js';
import type { StoredMicroVm } from '../resources/stored.js';
import type { StoredPool } from '../resources/stored-pool.js';
import type { AgentPki } from '../runtime/pki.js';
import { Notifier, pause } from '../runtime/waiting.js';
import { openLogs } from './host-calls.js';
import { replicasOf } from './replicas.js';

interface Means {
  view: View;
  pki: AgentPki;
}

export interface PoolLogsQuery {
  follow: boolean;
  tail: number | undefined;
  replica: string | undefined;
}

/** A guest need never end a line. */
const LONGEST_LINE = 16 * 1024;
/** Each takes a connection to its host. */
const MOST_AT_ONCE = 64;
const LAST_LINES = { count: 20, length: 300, waitMs: 5000 };
const RETRY_MS = 1000;

async function* linesOf(chunks: AsyncIterable<Uint8Array> | Uint8Array[]): AsyncGenerator<string[]> {
  const decoder = new TextDecoder();
  let rest = '';
  for await (const chunk of chunks) {
    const lines = (rest + decoder.decode(chunk, { stream: true })).split(/\r?\n/);
    rest = lines.pop() ?? '';
    if (rest.length >= LONGEST_LINE) {
      lines.push(rest);
      rest = '';
    }
    yield lines;
  }
  if (rest) yield [rest];
}

/** Runs `work` with a signal that also aborts when it is over, so that nothing stays attached to `signal`. */
async function within(signal: AbortSignal, work: (own: AbortController) => Promise<void>): Promise<void> {
  const own = new AbortController();
  const abort = (): void => own.abort();
  signal.addEventListener('abort', abort);
  try {
    if (!signal.aborted) await work(own);
  } finally {
    signal.removeEventListener('abort', abort);
    abort();
  }
}

/** As a host puts a line into the report of a guest that has failed. */
function asReported(line: string): string {
  return line
    .trimEnd()
    .slice(0, LAST_LINES.length)
    .replace(/[\p{Cc}\p{Cs}]/gu, ' ');
}

/** What it got in a short time: nothing, if the host does not answer. */
export async function lastLinesOf(means: Means, vm: StoredMicroVm, signal: AbortSignal): Promise<string[]> {
  const { count, waitMs } = LAST_LINES;
  let last: string[] = [];
  await within(signal, async (own) => {
    void pause(waitMs * means.view.slowness, own.signal).then(() => own.abort());
    for await (const lines of linesOf(await openLogs(means, vm, { follow: false, tail: count }, own.signal)))
      last = [...last, ...lines].slice(-count);
  }).catch(() => {});
  return last.map(asReported);
}

interface Reader {
  state: 'reading' | 'done' | 'failed';
  lastLine: string | undefined;
  retryAt: number;
}

/** The consoles of one pool, merged for one caller. */
class PoolLogs {
  readonly output = new PassThrough({ encoding: 'utf8' }).setMaxListeners(0).on('error', () => {});
  /** By replica. */
  readonly #readers = new Map<string, Reader>();
  /** `tail` is for these. Those that start later are shown from their first line. */
  readonly #atFirst: Set<string>;
  readonly #news = new Notifier();
  /** Kept here, since the pool may be gone before its failure can be shown. */
  #lastFailure: StoredPool['lastFailure'];
  #failureShown: string | undefined;
  #limitShown = false;

  constructor(
    private readonly means: Means,
    private readonly pool: string,
    private readonly query: PoolLogsQuery,
    private readonly signal: AbortSignal,
  ) {
    const placed = this.#replicas().flatMap(({ name, internal }) => (internal.claim ? [name] : []));
    this.#atFirst = new Set([...placed, this.#failure()?.replica ?? '']);
  }

  async run(): Promise<void> {
    const { means, query, signal } = this;
    let isStale = true;
    this.#news.listen(() => {
      isStale = true;
    });
    const stopListening = means.view.changed.listen(() => this.#news.notify());
    try {
      while (!signal.aborted) {
        isStale = false;
        await this.#showFailure();
        const busy = await this.#startReaders();
        const more = query.replica ? this.#replicas().length > 0 : means.view.get('pools', this.pool);
        if (!busy && !(query.follow && more)) return await this.#showFailure();
        await this.#news.until(() => isStale, RETRY_MS, signal);
      }
    } finally {
      stopListening();
      this.output.end();
    }
  }

  #replicas(): StoredMicroVm[] {
    return replicasOf(this.means.view, this.pool).filter(({ name }) => name === (this.query.replica ?? name));
  }

  #failure(): StoredPool['lastFailure'] {
    const pool = this.means.view.get('pools', this.pool)?.row;
    if (pool) this.#lastFailure = pool.lastFailure;
    const failure = this.#lastFailure;
    return failure?.replica === (this.query.replica ?? failure?.replica) ? failure : undefined;
  }

  async #send(name: string, lines: readonly string[]): Promise<void> {
    if (lines.length > 0 && !this.output.write(lines.map((line) => `${name} ${line}\n`).join('')))
      await once(this.output, 'drain', { signal: this.signal });
  }

  /** Its host may have removed it before all was read, so the lines that are missing come from the pool's row. */
  async #showFailure(): Promise<void> {
    const failure = this.#failure();
    if (!failure || failure.replica === this.#failureShown) return;
    const { replica, console, reason } = failure;
    const { state, lastLine } = this.#readers.get(replica) ?? {};
    if (state === 'reading') return;
    this.#failureShown = replica;
    this.#readers.set(replica, { state: 'done', lastLine, retryAt: 0 });
    const unread = lastLine === undefined ? 0 : console.lastIndexOf(asReported(lastLine)) + 1;
    const tail = (this.#atFirst.has(replica) ? this.query.tail : undefined) ?? console.length;
    await this.#send(replica, [...console.slice(Math.max(unread, console.length - tail)), `[weft] failed: ${reason}`]);
  }

  /** Returns whether any is at work. */
  async #startReaders(): Promise<boolean> {
    const { follow } = this.query;
    const vms = this.#replicas();
    const names = new Set([...vms.map(({ name }) => name), this.#failure()?.replica]);
    for (const [name, { state }] of this.#readers)
      if (state !== 'reading' && !names.has(name)) this.#readers.delete(name);
    const reading = [...this.#readers.values()].filter(({ state }) => state === 'reading').length;
    const due = vms.filter(({ name, status, internal }) => {
      const reader = this.#readers.get(name);
      if (reader) return follow && reader.state === 'failed' && reader.retryAt <= performance.now();
      // Until then its host has no console to follow.
      return internal.claim !== undefined && !(follow && status.phase === 'Starting');
    });
    for (const vm of due.splice(0, MOST_AT_ONCE - reading)) void this.#read(vm);
    if (follow && due[0] && !this.#limitShown) {
      this.#limitShown = true;
      await this.#send(due[0].name, [
        `[weft] not followed: the limit is ${MOST_AT_ONCE} replicas, so ask for it by name`,
      ]);
    }
    return [...this.#readers.values()].some(({ state }) => state === 'reading');
  }

  async #read(vm: StoredMicroVm): Promise<void> {
    const { name } = vm;
    const { follow, tail: asked } = this.query;
    const earlier = this.#readers.get(name);
    const reader: Reader = { state: 'reading', lastLine: earlier?.lastLine, retryAt: 0 };
    this.#readers.set(name, reader);
    const tail = reader.lastLine !== undefined ? 0 : this.#atFirst.has(name) ? asked : undefined;
    try {
      await within(this.signal, async ({ signal }) => {
        for await (const lines of linesOf(await openLogs(this.means, vm, { follow, tail }, signal))) {
          // A report has neither empty lines nor the kernel's goodbye.
          reader.lastLine =
            lines.findLast((line) => line.trim() !== '' && !line.includes('] reboot: ')) ?? reader.lastLine;
          await this.#send(name, lines);
        }
      });
      reader.state = 'done';
    } catch (error) {
      if (!earlier && codeOf(error) === 'host_unreachable')
        await this.#send(name, [`[weft] ${messageOf(error)}`]).catch(() => {});
      reader.retryAt = performance.now() + RETRY_MS;
      reader.state = 'failed';
    }
    this.#news.notify();
  }
}

/** Each line begins with its replica's name. With `follow` it ends only when the pool, or the one replica, is gone. */
export function openPoolLogs(
  means: Means,
  pool: string,
  query: PoolLogsQuery,
  signal: AbortSignal,
): AsyncIterable<string> {
  const logs = new PoolLogs(means, pool, query, signal);
  // It fails only when the caller has left.
  logs.run().catch(() => {});
  return logs.output;
}
