// Reading a tenant's YAML can take seconds and much memory, so it does not happen on the gateway's own thread.

import { once } from 'node:events';
import { Worker } from 'node:worker_threads';
import { codeOf, WeftError } from '../resources/errors.js';
import { withDeadline } from '../runtime/deadline.js';
import { packageFile } from '../runtime/files.js';
import { THREAD_FILES } from '../runtime/threads.js';
import { renderLimits } from './helm.js';
import type { Purpose, Translation } from './release.js';

export type ChartAnswer = { translation: Translation } | { refusal: string };

export async function translateOnThread(rendered: string, purpose: Purpose, outer: AbortSignal): Promise<Translation> {
  const tooMuch = new WeftError('invalid', 'what it renders is too large or too tangled to read');
  const worker = new Worker(packageFile(THREAD_FILES.chart), {
    workerData: { rendered, purpose },
    resourceLimits: { maxOldGenerationSizeMb: 256 },
  });
  worker.on('error', () => {});
  try {
    const [answer]: ChartAnswer[] = await withDeadline(outer, renderLimits.ms, tooMuch, (signal) =>
      once(worker, 'message', { signal }),
    );
    if (answer && 'translation' in answer) return answer.translation;
    throw new WeftError('invalid', answer?.refusal);
  } catch (error) {
    throw codeOf(error) === 'ERR_WORKER_OUT_OF_MEMORY' ? tooMuch : error;
  } finally {
    await worker.terminate();
  }
}
