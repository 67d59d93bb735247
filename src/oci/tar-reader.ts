import { extract, type Header } from 'tar-stream';
import { z } from 'zod';
import { messageOf, quote, WeftError } from '../resources/errors.js';
import { badImage, tame } from './messages.js';

const MAX_PAX_RECORDS = 256;
const CAPABILITY = 'SCHILY.xattr.security.capability';
/** More than the parser holds unread. */
const RECENT_BYTES = 256 * 1024;
const paxSchema = z.record(z.string(), z.string());

export interface TarItem {
  /** Names hold one character for each byte, since a file's name need not be UTF-8. */
  header: Header;
  pax: Record<string, string>;
  /** The value of security.capability, with one character for each byte. */
  capability: string | undefined;
  /** Where the content begins in the tar. */
  start: number;
  content: AsyncIterable<Uint8Array>;
}

/** Shows a name from a tar inside a message. */
export function quoteName(name: string): string {
  return tame(quote(Buffer.from(name, 'latin1').toString()));
}

/** The input that has just gone by. The parser reads pax values as UTF-8, which mangles one that is binary. */
class RecentBytes {
  readonly #chunks: Uint8Array[] = [];
  #start = 0;
  #end = 0;

  add(chunk: Uint8Array): void {
    while (this.#chunks[0] && this.#end - this.#start - this.#chunks[0].length > RECENT_BYTES)
      this.#start += this.#chunks.shift()?.length ?? 0;
    this.#chunks.push(chunk);
    this.#end += chunk.length;
  }

  /** The value of the last pax record `key` before `offset`, with one character for each byte. */
  paxValue(key: string, offset: number): string {
    const bytes = Buffer.concat(this.#chunks, Math.max(0, offset - this.#start));
    const at = bytes.lastIndexOf(` ${key}=`);
    const [length = ''] = /\d+$/.exec(bytes.toString('latin1', Math.max(0, at - 4), at)) ?? [];
    return length && bytes.toString('latin1', at + key.length + 2, at - length.length + Number(length) - 1);
  }
}

/** Calls `visit` for each entry in turn. Content that it does not read is skipped. */
export async function readTar(
  input: AsyncIterable<Uint8Array>,
  what: string,
  visit: (item: TarItem) => void | Promise<void>,
): Promise<void> {
  const options = { filenameEncoding: 'latin1', allowUnknownFormat: true, highWaterMark: 65_536 };
  const parser = extract(options);
  const recent = new RecentBytes();
  let failure: { error: unknown } | undefined;
  const fail = (error: unknown): void => {
    failure ??= { error };
    parser.destroy(new Error('stopped'));
  };
  let open = true;
  let wake = (): void => {};
  let visiting = Promise.resolve();
  parser.on('drain', () => wake());
  parser.on('error', (error) => {
    failure ??= { error: damaged(what, error) };
  });
  const closed = new Promise<void>((resolve) =>
    parser.on('close', () => {
      open = false;
      wake();
      resolve();
    }),
  );
  parser.on('entry', (header, stream, next) => {
    const handle = async (): Promise<void> => {
      const pax = paxSchema.parse(header.pax ?? {});
      if (Object.keys(pax).length > MAX_PAX_RECORDS) throw badImage(`${what} has an entry with too many attributes`);
      if (pax.path) header.name = Buffer.from(pax.path).toString('latin1');
      if (pax.linkpath) header.linkname = Buffer.from(pax.linkpath).toString('latin1');
      const content = bytesOf(stream);
      const capability = pax[CAPABILITY] && recent.paxValue(CAPABILITY, stream.offset);
      await visit({ header, pax, capability, start: stream.offset + 512, content });
      // The parser never ends the content of a folder that claims a size.
      if (header.type !== 'directory' && header.size > 0) for await (const _ of content);
    };
    visiting = handle().then(() => next(), fail);
  });

  try {
    for await (const chunk of input) {
      if (!open || failure) break;
      recent.add(chunk);
      if (parser.write(chunk)) continue;
      await new Promise<void>((resolve) => {
        wake = resolve;
      });
    }
    if (!failure) parser.end(undefined);
  } catch (error) {
    fail(error);
  }
  await closed;
  await visiting;
  if (failure) throw failure.error;
}

async function* bytesOf(stream: AsyncIterable<unknown>): AsyncGenerator<Uint8Array> {
  for await (const chunk of stream) if (chunk instanceof Uint8Array) yield chunk;
}

export function damaged(what: string, error: unknown): WeftError {
  return error instanceof WeftError ? error : badImage(`${what} is damaged or no tar (${tame(messageOf(error))})`);
}
