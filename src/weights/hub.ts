// Hugging Face's API, as far as it takes to list a repository at one commit.

import { z } from 'zod';
import { invalidField, listSome, quote, WeftError } from '../resources/errors.js';
import { MiB } from '../resources/quantity.js';
import { type FoundWeights, isSafePath, type WeightSource, weightLimits } from '../resources/weights.js';
import { drop, type FileServer, nameOf } from './file-server.js';

export const DEFAULT_HUB = 'https://huggingface.co';

/** The hub gives 1,000 entries on each. */
const MOST_PAGES = 50;
const PAGE_BYTES = 4 * MiB;

const revisionSchema = z.object({ sha: z.string().regex(/^[0-9a-f]{40}$/) });
const entrySchema = z.object({
  type: z.string(),
  path: z.string().max(4096),
  oid: z.string().optional(),
  size: z.int().min(0).default(0),
  // A file in Xet storage has this too.
  lfs: z.object({ oid: z.string(), size: z.int().min(0) }).nullish(),
});

type Entry = z.output<typeof entrySchema>;

/** `*` stands for any characters, slashes too, and a pattern that ends in a slash for all in that folder. */
export function matches(pattern: string, path: string): boolean {
  // No regular expression: one with many stars can take for ever.
  const [first = '', ...rest] = (pattern.endsWith('/') ? `${pattern}*` : pattern).split('*');
  const last = rest.pop();
  if (last === undefined) return path === first;
  if (!path.startsWith(first)) return false;
  let at = first.length;
  for (const part of rest) {
    at = path.indexOf(part, at);
    if (at < 0) return false;
    at += part.length;
  }
  return path.length - last.length >= at && path.endsWith(last);
}

async function getJson<Schema extends z.ZodType>(
  url: URL,
  schema: Schema,
  server: FileServer,
  signal: AbortSignal,
): Promise<{ value: z.output<Schema>; link: string }> {
  const strange = new WeftError('invalid', `${nameOf(url)} does not answer as Hugging Face does`);
  const answer = await server.get(url, signal);
  const chunks: Buffer[] = [];
  let bytes = 0;
  for await (const chunk of server.read(answer)) {
    bytes += chunk.length;
    if (bytes > PAGE_BYTES) throw strange;
    chunks.push(chunk);
  }
  try {
    return {
      value: schema.parse(JSON.parse(Buffer.concat(chunks).toString())),
      link: String(answer.headers.link ?? ''),
    };
  } catch {
    throw strange;
  }
}

async function* entriesOf(tree: URL, server: FileServer, signal: AbortSignal): AsyncGenerator<Entry> {
  let query = '?recursive=true&expand=false';
  for (let page = 0; page < MOST_PAGES; page++) {
    const { value, link } = await getJson(new URL(query, tree), z.array(entrySchema), server, signal);
    yield* value.filter(({ type }) => type === 'file');
    const next = /<([^<>]*)>;\s*rel="?next\b/.exec(link)?.[1];
    if (next === undefined) return;
    // Only its query is taken: mirrors pass on links to the hub itself.
    query = URL.parse(next, tree.href)?.search ?? '';
  }
  throw invalidField('huggingFace', `the repository's list of files has more than ${MOST_PAGES} pages`);
}

function checksumOf({ path, oid = '', lfs }: Entry): string {
  if (lfs && /^[0-9a-f]{64}$/.test(lfs.oid)) return `sha256:${lfs.oid}`;
  if (!lfs && /^[0-9a-f]{40}$/.test(oid)) return `git:${oid}`;
  throw new WeftError('invalid', `the hub gives no checksum for ${quote(path)}`);
}

export async function listRepository(
  source: WeightSource,
  server: FileServer,
  signal: AbortSignal,
  keptCommit?: string,
): Promise<FoundWeights> {
  const { huggingFace: repository, revision = 'main', files: patterns = ['*'], to } = source;
  const { origin, pathname } = new URL(source.endpoint ?? DEFAULT_HUB);
  const hub = origin + pathname.replace(/\/+$/, '');
  const api = `${hub}/api/models/${repository}`;
  const about = new URL(`${api}/revision/${encodeURIComponent(revision)}`);
  const commit = keptCommit ?? (await getJson(about, revisionSchema, server, signal)).value.sha;

  const chosen = new Map<string, Entry>();
  const examples: string[] = [];
  for await (const entry of entriesOf(new URL(`${api}/tree/${commit}`), server, signal)) {
    if (examples.length < 8) examples.push(quote(entry.path));
    if (!patterns.some((pattern) => matches(pattern, entry.path))) continue;
    if (!isSafePath(entry.path) || !isSafePath(to ? `${to}/${entry.path}` : entry.path))
      throw invalidField(
        'files',
        `the repository has a file whose name cannot be used, ${quote(entry.path)}: leave it out`,
      );
    if (chosen.set(entry.path, entry).size > weightLimits.files)
      throw invalidField('files', `more than ${weightLimits.files} files match: choose fewer, or use a volume`);
  }
  const [first] = chosen.keys();
  if (first === undefined && !source.files) throw invalidField('huggingFace', 'the repository has no files');
  const unmatched = patterns.filter((pattern) => ![...chosen.keys()].some((path) => matches(pattern, path)));
  if (first === undefined || unmatched.length > 0) {
    const hint = unmatched.some((pattern) => /[?[]/.test(pattern)) ? ' (only * is a wildcard)' : '';
    throw invalidField(
      'files',
      `no file matches ${listSome(unmatched.map(quote))}${hint}; the repository begins with ${listSome(examples, 8)}`,
    );
  }

  const urlOf = (path: string): string =>
    `${hub}/${repository}/resolve/${commit}/${path.split('/').map(encodeURIComponent).join('/')}`;
  // Anyone may list a gated repository, so only a download shows whether the token will do.
  const sample = [...chosen.values()].find(({ lfs }) => lfs)?.path ?? first;
  drop(await server.get(new URL(urlOf(sample)), signal, [0, 0]));
  const files = [...chosen.values()].map((entry) => ({
    path: to ? `${to}/${entry.path}` : entry.path,
    url: urlOf(entry.path),
    bytes: entry.lfs?.size ?? entry.size,
    checksum: checksumOf(entry),
  }));
  return { commit, files };
}
