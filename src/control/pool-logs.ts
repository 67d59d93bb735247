// The consoles of a pool's replicas, read from their hosts.

import { once } from 'node:events';
import { PassThrough } from 'node:stream';
import type { View } from '../raft-view/view.js';
import { codeOf, messageOf } from '../resources/errors.js';
import type { StoredMicroVm } from '../resources/stored.js';
import type { AgentPki } from '../runtime/pki.js';
import { pause } from '../runtime/waiting.js';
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
const MOST_AT_ONCE = 32;
const LAST_LINES = { count: 20, length: 500, waitMs: 3000 };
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

/** What it got in a short time: nothing, if the host does not answer. */
export async function lastLinesOf(means: Means, vm: StoredMicroVm, signal: AbortSignal): Promise<string[]> {
  const { count, length, waitMs } = LAST_LINES;
  let last: string[] = [];
  await within(signal, async (own) => {
    void pause(waitMs * means.view.slowness, own.signal).then(() => own.abort());
    for await (const lines of linesOf(await openLogs(means, vm, { follow: false, tail: count }, own.signal)))
      last = [...last, ...lines].slice(-count);
  }).catch(() => {});
  return last.map((line) => line.slice(0, length));
}

/** Each line begins with its replica's name. With `follow` it ends only when the pool, or the one replica, is gone. */
export function openPoolLogs(
  means: Means,
  id: string,
  query: PoolLogsQuery,
  signal: AbortSignal,
): AsyncIterable<string> {
  const { view } = means;
  const output = new PassThrough({ encoding: 'utf8' }).setMaxListeners(2 * MOST_AT_ONCE + 10);
  const isWanted = (name: string): boolean => query.replica === undefined || name === query.replica;
  const send = async (name: string, lines: readonly string[]): Promise<void> => {
    if (lines.length > 0 && !output.write(lines.map((line) => `${name} ${line}\n`).join('')))
      await once(output, 'drain', { signal });
  };
  const present = (): StoredMicroVm[] => replicasOf(view, id).filter(({ name }) => isWanted(name));
  const atFirst = new Set(present().flatMap(({ name, internal }) => (internal.claim ? [name] : [])));
  /** By replica. `heard` is whether any of its lines was sent. */
  const readers = new Map<string, { state: 'reading' | 'done' | 'failed'; heard: boolean; retryAt: number }>();
  let failureShown: string | undefined;
  let turn = 0;

  const read = async (vm: StoredMicroVm): Promise<void> => {
    const { name } = vm;
    const earlier = readers.get(name);
    const reader = { state: 'reading' as 'reading' | 'done' | 'failed', heard: earlier?.heard ?? false, retryAt: 0 };
    readers.set(name, reader);
    const tail = reader.heard ? 0 : atFirst.has(name) ? query.tail : undefined;
    try {
      await within(signal, async (own) => {
        for await (const lines of linesOf(await openLogs(means, vm, { follow: query.follow, tail }, own.signal))) {
          reader.heard ||= lines.length > 0;
          await send(name, lines);
        }
      });
      reader.state = 'done';
    } catch (error) {
      if (!earlier && codeOf(error) === 'host_unreachable')
        await send(name, [`[weft] ${messageOf(error)}`]).catch(() => {});
      reader.retryAt = performance.now() + RETRY_MS;
      reader.state = 'failed';
    }
    turn++;
  };

  const showFailure = async (): Promise<void> => {
    const failure = view.get('pools', id)?.row.lastFailure;
    if (!failure || failure.replica === failureShown || !isWanted(failure.replica)) return;
    const reader = readers.get(failure.replica);
    if (reader?.state === 'reading') return;
    failureShown = failure.replica;
    const lines = reader?.heard ? [] : failure.console;
    const tail = readers.size === 0 ? (query.tail ?? lines.length) : lines.length;
    if (!reader) readers.set(failure.replica, { state: 'done', heard: true, retryAt: 0 });
    await send(failure.replica, [...lines.slice(Math.max(0, lines.length - tail)), `[weft] failed: ${failure.reason}`]);
  };

  const run = async (): Promise<void> => {
    while (!signal.aborted) {
      const seen = [turn, view.revision].join();
      await showFailure();
      const vms = present();
      const names = new Set([...vms.map(({ name }) => name), view.get('pools', id)?.row.lastFailure?.replica]);
      for (const [name, { state }] of readers) if (state !== 'reading' && !names.has(name)) readers.delete(name);
      const reading = [...readers.values()].filter(({ state }) => state === 'reading').length;
      const due = vms.filter(({ name, status, internal }) => {
        const reader = readers.get(name);
        if (reader) return query.follow && reader.state === 'failed' && reader.retryAt <= performance.now();
        // Until then its host has no console to follow.
        return internal.claim !== undefined && !(query.follow && status.phase === 'Starting');
      });
      for (const vm of due.slice(0, MOST_AT_ONCE - reading)) void read(vm);
      const moreToCome = query.follow && (vms.length > 0 || (!query.replica && view.get('pools', id)));
      if (reading + due.length === 0 && !moreToCome) return;
      await view.changed.until(() => [turn, view.revision].join() !== seen, query.follow ? RETRY_MS : 20, signal);
    }
  };
  void run()
    .catch(() => {})
    .finally(() => output.end());
  return output;
}
