import { parentPort, workerData } from 'node:worker_threads';
import { WeftError } from '../resources/errors.js';
import { translate } from './release.js';
import type { ChartAnswer } from './thread.js';

function answer(): ChartAnswer {
  try {
    return { translation: translate(workerData.rendered, workerData.purpose) };
  } catch (error) {
    if (error instanceof WeftError) return { refusal: error.message };
    throw error;
  }
}

parentPort?.postMessage(answer());
