// QEMU's monitor, over QMP. It serves one connection at a time.
import { z } from 'zod';
import { WeftError } from '../resources/errors.js';
import { Notifier } from '../runtime/waiting.js';
import { printable } from './channel.js';
import { connectLines } from './line-socket.js';
import { guestFiles } from './qemu-args.js';

const ANSWER_TIMEOUT_MS = 10_000;

const answerSchema = z.union([
  z.object({
    return: z.object({
      status: z
        .string()
        .regex(/^[\w-]{1,40}$/)
        .optional(),
    }),
  }),
  z.object({ error: z.object({ desc: z.string() }) }),
]);
type Answer = z.output<typeof answerSchema>;

function answerOf(line: string): Answer | undefined {
  try {
    return answerSchema.parse(JSON.parse(line));
  } catch {
    return undefined;
  }
}

export interface Monitor {
  /** One at a time. Gives the `status` of the answer, if it has one. */
  execute(command: string, parameters?: object): Promise<string | undefined>;
  close(): void;
}

export async function connectMonitor(
  dir: string,
  signal: AbortSignal,
  timeoutMs = ANSWER_TIMEOUT_MS,
): Promise<Monitor> {
  const changed = new Notifier();
  let asked: { answer?: Answer | undefined } = {};
  let closed = false;
  const socket = await connectLines(dir, guestFiles.monitor, (line) => {
    if (asked.answer) return false;
    asked.answer = answerOf(line);
    changed.notify();
    return asked.answer !== undefined;
  });
  void socket.closed.then(() => {
    closed = true;
    changed.notify();
  });
  const execute: Monitor['execute'] = async (command, parameters) => {
    asked = {};
    socket.send(JSON.stringify({ execute: command, arguments: parameters }));
    await changed.until(() => closed || asked.answer !== undefined, timeoutMs, signal);
    const { answer } = asked;
    if (answer && 'return' in answer) return answer.return.status;
    if (answer) throw new WeftError('environment', `QEMU refuses ${command}: ${printable(answer.error.desc)}`);
    // A late answer would be taken for the next command's.
    socket.close();
    throw new WeftError('environment', `QEMU does not answer ${command}`);
  };
  await execute('qmp_capabilities').catch((error) => {
    socket.close();
    throw error;
  });
  return { execute, close: socket.close };
}

/**
 * QEMU's run state, such as "running". Undefined if the monitor is dead or silent.
 * With `unpause`, a guest that was left paused for a snapshot runs on.
 */
export async function queryRunState(dir: string, signal: AbortSignal, unpause = false): Promise<string | undefined> {
  const monitor = await connectMonitor(dir, signal).catch(() => undefined);
  try {
    if (unpause) await monitor?.execute('cont').catch(() => {});
    return await monitor?.execute('query-status').catch(() => undefined);
  } finally {
    monitor?.close();
  }
}

/** RAM is in a file of its own, so only the devices' state is saved or loaded. */
export async function leaveOutRam(monitor: Monitor): Promise<void> {
  await monitor.execute('migrate-set-capabilities', { capabilities: [{ capability: 'x-ignore-shared', state: true }] });
}
