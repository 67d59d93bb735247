// Runs the server on a thread of its own, so that it neither waits for the agent's other work nor delays it.
import { startThread } from '../runtime/threads.js';
import type { Authority, AuthoritySettings } from './authority.js';

const PULSE_EVERY_MS = 100;

export interface ThreadData {
  settings: AuthoritySettings;
  hungAfterMs: number;
  /** One shared counter, of the changes that were sent. */
  sent: Int32Array;
  /** One shared counter, which moves for as long as the agent's own thread does. */
  pulse: Int32Array;
}

/** `settings.counts` must be shared memory. The server falls silent while this thread has hung for `hungAfterMs`. */
export async function startAuthorityThread(
  settings: AuthoritySettings,
  hungAfterMs: number,
  onError: (error: unknown) => void,
): Promise<Authority> {
  const sent = new Int32Array(new SharedArrayBuffer(4));
  const pulse = new Int32Array(new SharedArrayBuffer(4));
  const workerData: ThreadData = { settings, hungAfterMs, sent, pulse };
  const worker = await startThread('dns', workerData, onError);
  const timer = setInterval(() => {
    Atomics.add(pulse, 0, 1);
    Atomics.notify(pulse, 0);
  }, PULSE_EVERY_MS);
  return {
    change(change) {
      worker.postMessage(change);
      Atomics.add(sent, 0, 1);
    },
    async stop() {
      clearInterval(timer);
      await worker.terminate();
    },
  };
}
