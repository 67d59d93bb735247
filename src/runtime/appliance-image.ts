import { createHash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { join } from 'node:path';
import { type ApplianceImage, applianceImageSchema, bootParts, imageFiles } from '../resources/appliance-image.js';
import { messageOf, WeftError } from '../resources/errors.js';
import { readState } from './files.js';

export async function sha256OfFile(path: string): Promise<string> {
  const hash = createHash('sha256');
  try {
    for await (const chunk of createReadStream(path)) hash.update(chunk);
  } catch (error) {
    throw new WeftError('environment', `cannot read ${path}: ${messageOf(error)}`);
  }
  return hash.digest('hex');
}

/** Reads the image in `dir`, and refuses one whose files are not those that were built. */
export async function readApplianceImage(dir: string): Promise<ApplianceImage> {
  const image = await readState(join(dir, imageFiles.description), applianceImageSchema);
  if (!image) throw new WeftError('invalid', `${dir} holds no appliance image: "weft appliance build" makes one`);
  for (const part of bootParts) {
    const file = join(dir, imageFiles[part]);
    if ((await sha256OfFile(file)) !== image.sha256[part])
      throw new WeftError('invalid', `${file} is damaged: its checksum is wrong. Copy it again`);
  }
  return image;
}
