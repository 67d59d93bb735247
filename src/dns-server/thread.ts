// Runs the server on a thread of its own, so that it neither waits for the agent's other work nor delays it.
import { startThread } from '../runtime/threads.js';
import type { Authority, AuthoritySettings } from './authority.js';

export interface ThreadData {
  settings: AuthoritySettings;
  /** One shared counter, of the changes that were sent. */
  sent: Int32Array;
}

/** `settings.counts` must be shared memory. The server falls silent while this thread has hung for `hungAfterMs`. */
export async function startAuthorityThread(
  settings: AuthoritySettings,
  hungAfterMs: number,
  onError: (error: unknown) => void,
): Promise<Authority> {
  const sent = new Int32Array(new SharedArrayBuffer(4));
  const workerData: ThreadData = { settings, sent };
  const worker = await startThread('dns', workerData, hungAfterMs, onError);
  return {
    change(change) {
      worker.postMessage(change);
      Atomics.add(sent, 0, 1);
    },
    async stop() {
      await worker.terminate();
    },
  };
}
