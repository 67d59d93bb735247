import { Notifier } from '../runtime/waiting.js';
import { connectLines } from './line-socket.js';
import { guestFiles } from './qemu-args.js';

const ANSWER_TIMEOUT_MS = 10_000;

/** QEMU's run state, such as "running", asked over QMP. Undefined if the monitor is dead or silent. */
export async function queryRunState(dir: string, signal: AbortSignal): Promise<string | undefined> {
  const answered = new Notifier();
  let state: string | undefined;
  const onLine = (line: string): boolean => {
    state ??= /^\{"return": \{.*"status": "([\w-]+)"/.exec(line)?.[1];
    answered.notify();
    return false;
  };
  const socket = await connectLines(dir, guestFiles.monitor, onLine).catch(() => undefined);
  if (!socket) return undefined;
  socket.send('{"execute":"qmp_capabilities"}');
  socket.send('{"execute":"query-status"}');
  await answered.until(() => state !== undefined, ANSWER_TIMEOUT_MS, signal);
  socket.close();
  return state;
}
