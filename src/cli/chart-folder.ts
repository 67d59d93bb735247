// Packs a chart's folder as "helm package" does: links are followed, and .helmignore is honoured.

import { readdir, readFile, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { gzipSync } from 'node:zlib';
import { pack } from 'tar-stream';
import { MiB } from '../resources/quantity.js';
import { readIfPresent } from '../runtime/files.js';

const MOST_BYTES = 100 * MiB;
const ALWAYS_IGNORED = ['.git/', 'templates/.?*'];

/** Paths of folders end with "/". */
function ruleOf(line: string): RegExp {
  if (line.startsWith('!')) throw new Error('Weft cannot read "!" in .helmignore: use "helm package"');
  const glob = line.replace(/^\/|\/$/g, '');
  const source = glob
    .replace(/[.+${}()|]/g, '\\$&')
    .replaceAll('*', '[^/]*')
    .replaceAll('?', '[^/]');
  return new RegExp(`${/\/./.test(line) ? '^' : '(^|/)'}${source}/${line.endsWith('/') ? '' : '?'}$`);
}

export async function packChart(folder: string): Promise<Buffer> {
  await stat(join(folder, 'Chart.yaml'));
  const lines = ((await readIfPresent(join(folder, '.helmignore'))) ?? '').split('\n').map((line) => line.trim());
  const rules = [...ALWAYS_IGNORED, ...lines.filter((line) => /^[^#]/.test(line))].map(ruleOf);
  const tar = pack();
  let bytes = 0;
  const add = async (within: string): Promise<void> => {
    for (const name of (await readdir(join(folder, within))).sort()) {
      const found = await stat(join(folder, within, name));
      const path = within + name + (found.isDirectory() ? '/' : '');
      if (rules.some((rule) => rule.test(path))) continue;
      bytes += found.size;
      if (bytes > MOST_BYTES) throw new Error('it holds more than 100Mi');
      if (found.isDirectory()) await add(path);
      // With no time in it, the same files give the same digest.
      else if (found.isFile())
        tar.entry({ name: `chart/${path}`, mtime: new Date(0) }, await readFile(join(folder, path)));
      else throw new Error(`${path} is no file or folder`);
    }
  };
  await add('');
  tar.finalize();
  return gzipSync(await buffer(tar));
}
