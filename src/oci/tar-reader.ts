import { extract, type Header } from 'tar-stream';
import { z } from 'zod';
import { messageOf, quote, WeftError } from '../resources/errors.js';
import { badImage, tame } from './messages.js';

const MAX_PAX_RECORDS = 256;
const paxSchema = z.record(z.string(), z.string());

export interface TarItem {
  /** Names hold one character for each byte, since a file's name need not be UTF-8. */
  header: Header;
  pax: Record<string, string>;
  /** Where the content begins in the tar. */
  start: number;
  content: AsyncIterable<Uint8Array>;
}

/** Shows a name from a tar inside a message. */
export function quoteName(name: string): string {
  return tame(quote(Buffer.from(name, 'latin1').toString()));
}

/** Calls `visit` for each entry in turn. Content that it does not read is skipped. */
export async function readTar(
  input: AsyncIterable<Uint8Array>,
  what: string,
  visit: (item: TarItem) => void | Promise<void>,
): Promise<void> {
  const options = { filenameEncoding: 'latin1', allowUnknownFormat: true, highWaterMark: 65_536 };
  const parser = extract(options);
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
      await visit({ header, pax, start: stream.offset + 512, content });
      // The parser never ends the content of a folder that claims a size.
      if (header.type !== 'directory' && header.size > 0) for await (const _ of content);
    };
    visiting = handle().then(() => next(), fail);
  });

  try {
    for await (const chunk of input) {
      if (!open || failure) break;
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
