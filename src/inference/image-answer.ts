// OpenAI's answer to a call for images, written while they arrive, so that none is ever held whole.

import type { ImageRequest } from './comfyui-request.js';

export interface FlowingImage {
  format: string;
  /** It is read once the image before it has ended. */
  bytes: AsyncIterable<Buffer>;
}

async function* base64(chunks: AsyncIterable<Buffer>): AsyncGenerator<string> {
  let rest = Buffer.alloc(0);
  for await (const chunk of chunks) {
    const bytes = Buffer.concat([rest, chunk]);
    const whole = bytes.length - (bytes.length % 3);
    rest = bytes.subarray(whole);
    if (whole > 0) yield bytes.toString('base64', 0, whole);
  }
  if (rest.length > 0) yield rest.toString('base64');
}

export async function* imagesAsJson(
  images: FlowingImage[],
  request: ImageRequest,
  created: number,
): AsyncGenerator<string> {
  const [format, ...others] = new Set(images.map(({ format }) => format));
  yield `{"created":${created},${others.length === 0 ? `"output_format":"${format}",` : ''}"data":[`;
  for (const [index, { format, bytes }] of images.entries()) {
    const member = request.response_format === 'url' ? `"url":"data:image/${format};base64,` : '"b64_json":"';
    yield `${index > 0 ? ',' : ''}{${member}`;
    yield* base64(bytes);
    yield '"}';
  }
  yield ']}';
}

export async function* imagesAsEvents(
  images: FlowingImage[],
  request: ImageRequest,
  created: number,
): AsyncGenerator<string> {
  const type = 'image_generation.completed';
  const known = {
    type,
    created_at: created,
    size: request.size?.join('x') ?? 'auto',
    quality: 'auto',
    background: 'auto',
  };
  for (const { format, bytes } of images) {
    yield `event: ${type}\ndata: ${JSON.stringify({ ...known, output_format: format }).slice(0, -1)},"b64_json":"`;
    yield* base64(bytes);
    yield '"}\n\n';
  }
}
