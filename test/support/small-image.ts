import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { bootParts, imageFiles } from '../../src/resources/appliance-image.js';
import { sha256 } from '../../src/runtime/secrets.js';

/** An appliance image of a few bytes, which a host stores and cannot boot. */
export function imageIn(home, version) {
  const dir = join(home, version);
  mkdirSync(dir, { recursive: true });
  for (const part of bootParts) writeFileSync(join(dir, imageFiles[part]), part + version);
  const image = {
    version,
    node: '24',
    sha256: Object.fromEntries(bootParts.map((part) => [part, sha256(part + version)])),
  };
  writeFileSync(join(dir, imageFiles.description), JSON.stringify({ format: 1, ...image }));
  return { ...image, dir };
}
