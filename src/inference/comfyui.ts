// One call for images as one job of ComfyUI, from the queue to the removal of its files.

import { randomInt, randomUUID } from 'node:crypto';
import { Readable } from 'node:stream';
import { quote, WeftError } from '../resources/errors.js';
import { modelDefaults } from '../resources/model.js';
import { formatSize, MiB, parseDuration } from '../resources/quantity.js';
import type { StoredModel } from '../resources/stored-model.js';
import { pause } from '../runtime/waiting.js';
import type { Answer } from '../serving/paths.js';
import { engineFault, readImages, readReceipt, type SavedImage } from './comfyui-reports.js';
import { type ImageRequest, type Job, jobOf, readImageRequest } from './comfyui-request.js';
import { ComfyUiSession } from './comfyui-session.js';
import { type FlowingImage, imagesAsEvents, imagesAsJson } from './image-answer.js';
import type { EngineLink, ModelCall } from './model-call.js';

const MOST_IMAGE_BYTES = 64 * MiB;
const POLL_MS = { first: 50, longest: 250 };
/** How long a call that is over may keep its slot, to cancel its job and clear up. */
const PARTING_MS = 10_000;

class Run {
  /** Set while ComfyUI may have the job in its queue, or be running it. */
  #pending: string | undefined;
  #known: string | undefined;
  #work: Promise<unknown> = Promise.resolve();

  constructor(
    private readonly session: ComfyUiSession,
    private readonly job: Job,
  ) {}

  /** It settles as soon as `signal` aborts, although a request may still be on the link. */
  images(request: ImageRequest, signal: AbortSignal): Promise<FlowingImage[]> {
    return new Promise((resolve, reject) => {
      signal.throwIfAborted();
      signal.addEventListener('abort', () => reject(signal.reason), { once: true });
      this.#work = this.#execute(signal)
        .then((saved) => this.#locate(saved, request))
        .then(resolve, reject);
    });
  }

  async #execute(signal: AbortSignal): Promise<SavedImage[]> {
    const { session, job } = this;
    const queued = await session.exchange('POST', '/prompt', { prompt: job.workflow, prompt_id: job.id });
    const { id, refusal } = readReceipt(queued.body, job);
    this.#pending = this.#known = id;
    if (refusal) throw refusal;
    if (!id) throw engineFault(`answered ${queued.status} to the workflow, with no job`);
    for (let waitMs = POLL_MS.first; ; waitMs = Math.min(waitMs * 1.5, POLL_MS.longest)) {
      await pause(waitMs, signal);
      signal.throwIfAborted();
      const { status, body } = await session.exchange('GET', `/history/${id}`);
      if (status !== 200) throw engineFault(`answered ${status} when asked for the job`);
      const saved = readImages(body, id);
      if (!saved) continue;
      this.#pending = undefined;
      return saved;
    }
  }

  /** All are looked at first, since an error can no longer be told once the answer has begun. */
  async #locate(saved: SavedImage[], { output_format, output_compression }: ImageRequest): Promise<FlowingImage[]> {
    const images: FlowingImage[] = [];
    for (const { file, format: own } of saved) {
      const path = `/view?${new URLSearchParams(file)}`;
      const bytes = await this.session.sizeOf(path);
      if (bytes === undefined)
        throw engineFault(
          `does not have ${quote(file.filename)}, perhaps from a cached run: end the workflow with a SaveImage node`,
        );
      if (bytes > MOST_IMAGE_BYTES) throw engineFault(`saved an image of more than ${formatSize(MOST_IMAGE_BYTES)}`);
      const format = output_format ?? own;
      const conversion = format === 'png' ? '&channel=rgb' : `&preview=${format}%3B${output_compression ?? 100}`;
      images.push({
        format,
        bytes: this.session.download(format === own ? path : path + conversion, MOST_IMAGE_BYTES),
      });
    }
    return images;
  }

  async end(): Promise<void> {
    const { session } = this;
    const deadline = setTimeout(() => session.close(), PARTING_MS).unref();
    try {
      await this.#work;
      if (this.#pending) {
        // In this order, a job that starts in between is still caught.
        await session.exchange('POST', '/queue', { delete: [this.#pending] });
        await session.exchange('POST', '/interrupt', { prompt_id: this.#pending });
      }
      if (!this.#known) return;
      await session.exchange('POST', '/history', { delete: [this.#known] });
      await session.exchange('DELETE', `/weft/results?job=${this.job.id}`);
    } catch {
      // The replica sweeps up what is left.
    } finally {
      clearTimeout(deadline);
      session.close();
    }
  }
}

/**
 * Checks the call's fields, and only then asks `connect` for a replica. It closes the link, whatever happens.
 * Throws `invalid` with the field for the caller's mistakes, and `model_failed` or `model_timeout` for the engine's.
 */
export async function generateImages(
  call: ModelCall,
  model: StoredModel,
  connect: () => Promise<EngineLink>,
): Promise<Answer> {
  const request = readImageRequest(call.fields);
  // Some nodes take no seed beyond 32 bits.
  const job = jobOf(model, request, { id: randomUUID(), seed: randomInt(2 ** 31) });
  const run = new Run(new ComfyUiSession(await connect()), job);

  const over = new AbortController();
  const timeout = model.spec.timeout ?? modelDefaults.timeout;
  const silence = setTimeout(
    () =>
      over.abort(
        new WeftError('model_timeout', `ComfyUI gave no image within the timeout of ${model.name}, ${timeout}`),
      ),
    parseDuration(timeout),
  );
  const leave = (): void => over.abort(call.signal.reason);
  over.signal.addEventListener('abort', () => {
    clearTimeout(silence);
    call.signal.removeEventListener('abort', leave);
    void run.end();
  });
  if (call.signal.aborted) leave();
  else call.signal.addEventListener('abort', leave);

  const images = await run.images(request, over.signal).catch((error: unknown) => {
    over.abort(error);
    throw error;
  });
  async function* pieces(): AsyncGenerator<string> {
    for await (const piece of (request.stream ? imagesAsEvents : imagesAsJson)(
      images,
      request,
      Math.floor(Date.now() / 1000),
    )) {
      over.signal.throwIfAborted();
      silence.refresh();
      yield piece;
    }
  }
  const body = Readable.from(pieces(), { objectMode: false })
    .on('error', () => {})
    .once('close', () => over.abort());
  over.signal.addEventListener('abort', () => body.destroy(over.signal.reason));
  return { status: 200, headers: ['content-type', request.stream ? 'text/event-stream' : 'application/json'], body };
}
