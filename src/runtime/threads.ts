import { once } from 'node:events';
import { Worker } from 'node:worker_threads';
import { applianceGuest } from '../resources/appliance-image.js';
import { WeftError } from '../resources/errors.js';
import { packageFile } from './files.js';
import { type Pulse, startPulse } from './pulse.js';

/** What each thread runs. The appliance's bundle keeps a file at each of these paths. */
export const THREAD_FILES = {
  chart: 'dist/charts/thread-main.js',
  dns: 'dist/dns-server/thread-main.js',
  tls: 'dist/gateway/tls-thread-main.js',
} as const;

/** Little outlives its packet, so V8's default of 48 would be memory for no gain. */
const YOUNG_HEAP_MIB = 6;

/** A thread's first message. */
export interface ThreadStart {
  failure?: string;
}

/** Under an emulator each would add seconds to the start. */
export function threadsAreCheap(): boolean {
  return !process.env[applianceGuest.env.emulated];
}

/** What a thread finds in its `workerData`, beside its own settings. */
export interface Pulsed {
  pulse: Pulse;
}

/** Nothing listens for its errors: if the thread dies, so must the agent, to be started again. */
export async function startThread<Message>(
  name: keyof typeof THREAD_FILES,
  data: object,
  hungAfterMs: number,
  onMessage: (message: Message) => void,
): Promise<Worker> {
  const resourceLimits = { maxYoungGenerationSizeMb: YOUNG_HEAP_MIB };
  const { pulse, stop } = startPulse(hungAfterMs);
  const worker = new Worker(packageFile(THREAD_FILES[name]), { workerData: { ...data, pulse }, resourceLimits });
  worker.once('exit', stop);
  worker.once('message', () => worker.on('message', onMessage));
  const [start]: ThreadStart[] = await once(worker, 'message');
  if (!start?.failure) return worker;
  await worker.terminate();
  throw new WeftError('environment', start.failure);
}
