// Runs the server on a thread of its own, so that it neither waits for the agent's other work nor delays it.
import { once } from 'node:events';
import { Worker } from 'node:worker_threads';
import { WeftError } from '../resources/errors.js';
import { packageFile } from '../runtime/files.js';
import type { Authority, AuthoritySettings } from './authority.js';

/** cluster/weft-bundle.ts leaves a file at this path. */
const THREAD_ENTRY = 'dist/dns-server/thread-main.js';

const PULSE_EVERY_MS = 100;
/** Nothing outlives its query, so V8's default of 48 would be memory for no gain. */
const YOUNG_HEAP_MIB = 6;

export interface ThreadData {
  settings: AuthoritySettings;
  hungAfterMs: number;
  /** One shared counter, of the changes that were sent. */
  sent: Int32Array;
  /** One shared counter, which moves for as long as the agent's own thread does. */
  pulse: Int32Array;
}

/** The thread's first message. Any that follow are errors to log. */
export interface ThreadStart {
  failure?: string;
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
  const resourceLimits = { maxYoungGenerationSizeMb: YOUNG_HEAP_MIB };
  const worker = new Worker(packageFile(THREAD_ENTRY), { workerData, resourceLimits });
  const [start]: ThreadStart[] = await once(worker, 'message');
  if (start?.failure) {
    await worker.terminate();
    throw new WeftError('environment', start.failure);
  }
  // Nothing listens for 'error': if the thread dies, so must the agent, to be started again.
  worker.on('message', onError);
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
