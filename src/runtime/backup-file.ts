// The backup file: a tar of small entries, the last of which is the SHA-256 of every byte before its content.

import { createHash } from 'node:crypto';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { extract, pack } from 'tar-stream';
import { z } from 'zod';
import {
  BACKUP_FORMAT,
  type BackupHeader,
  type BackupInfo,
  type BackupRow,
  backupHeaderSchema,
  backupRowSchema,
  backupSummarySchema,
  ROWS_PER_ENTRY,
} from '../resources/backup.js';
import { messageOf, quote, WeftError } from '../resources/errors.js';
import type { Blob } from '../resources/image-source.js';
import { MiB } from '../resources/quantity.js';
import { STORE_FORMAT } from '../resources/stored.js';
import { validate } from '../resources/validation.js';

const NAMES = { header: 'weft-backup.json', summary: 'summary.json', failure: 'FAILED', checksum: 'SHA256' };
const BLOCK_BYTES = 512;
/** The checksum's one block, and the two empty ones that end a tar. */
const TAIL_BYTES = 3 * BLOCK_BYTES;
const MOST_ENTRY_BYTES = 16 * MiB;
const BLOB_PART = /^blobs\/([\w-]+)\/(\w+)-(\d+)\/(\d+)$/;

export type BackupPiece =
  | { kind: 'header'; header: BackupHeader }
  | { kind: 'rows'; rows: BackupRow[] }
  | { kind: 'part'; blob: Blob; offset: number; data: Uint8Array }
  | { kind: 'summary'; missing: BackupInfo['missing'] };

function damaged(why: string): WeftError {
  return new WeftError('invalid', `the backup is damaged or cut short: ${why}`);
}

async function tarEntry(name: string, data: Uint8Array | string): Promise<Buffer> {
  const tar = pack();
  tar.entry({ name, mode: 0o600 }, Buffer.from(data));
  tar.finalize();
  return (await buffer(tar)).subarray(0, -2 * BLOCK_BYTES);
}

function tailFor(digest: string): Buffer {
  return Buffer.concat([Buffer.from(`${digest}\n`)], TAIL_BYTES);
}

function encode(piece: BackupPiece, index: number): Promise<Buffer> {
  switch (piece.kind) {
    case 'header':
      return tarEntry(NAMES.header, JSON.stringify(piece.header));
    case 'rows':
      return tarEntry(`rows/${String(index).padStart(6, '0')}.json`, JSON.stringify(piece.rows));
    case 'part': {
      const { project, id, bytes } = piece.blob;
      return tarEntry(`blobs/${project}/${id}-${bytes}/${String(piece.offset).padStart(12, '0')}`, piece.data);
    }
    case 'summary':
      return tarEntry(NAMES.summary, JSON.stringify({ missing: piece.missing }));
  }
}

/** If `pieces` fails, the reason goes where the checksum would, so that the reader can show it. */
export async function* writeBackup(pieces: AsyncIterable<BackupPiece>): AsyncGenerator<Uint8Array> {
  const hash = createHash('sha256');
  let index = 0;
  try {
    for await (const piece of pieces) {
      const entry = await encode(piece, index++);
      hash.update(entry);
      yield entry;
    }
  } catch (error) {
    yield await tarEntry(NAMES.failure, messageOf(error));
    return;
  }
  const head = (await tarEntry(NAMES.checksum, `${'0'.repeat(64)}\n`)).subarray(0, BLOCK_BYTES);
  yield Buffer.concat([head, tailFor(hash.update(head).digest('hex'))]);
}

export function checkBackupFormat({
  format,
  storeFormat = 0,
}: {
  format: number;
  storeFormat?: number | undefined;
}): void {
  if (format > BACKUP_FORMAT || storeFormat > STORE_FORMAT)
    throw new WeftError('invalid', 'the backup has a format from a newer release: upgrade Weft to read it');
}

function decode(name: string, data: Buffer): BackupPiece {
  const [, project, id, bytes, offset] = BLOB_PART.exec(name) ?? [];
  if (project && id) return { kind: 'part', blob: { project, id, bytes: Number(bytes) }, offset: Number(offset), data };
  if (name === NAMES.failure) throw new WeftError('unavailable', `the backup failed: ${data.toString()}`);
  const parse = <Schema extends z.ZodType>(schema: Schema): z.output<Schema> => {
    try {
      return validate(schema, JSON.parse(data.toString()));
    } catch (error) {
      // The parser's message would quote the records.
      throw damaged(`${quote(name)}: ${error instanceof WeftError ? error.message : 'is not JSON'}`);
    }
  };
  if (name === NAMES.summary) return { kind: 'summary', ...parse(backupSummarySchema) };
  if (name.startsWith('rows/')) return { kind: 'rows', rows: parse(z.array(backupRowSchema).max(ROWS_PER_ENTRY)) };
  if (name !== NAMES.header) throw damaged(`it has the unknown entry ${quote(name)}`);
  checkBackupFormat(parse(z.object({ format: z.int(), storeFormat: z.int().optional() })));
  return { kind: 'header', header: parse(backupHeaderSchema) };
}

/** The pieces, in order. None can be trusted until it has ended without an error. */
export async function* readBackup(chunks: AsyncIterable<Uint8Array>): AsyncGenerator<BackupPiece> {
  const hash = createHash('sha256');
  let tail: Buffer = Buffer.alloc(0);
  let readFailure: unknown;
  async function* hashed(): AsyncGenerator<Uint8Array> {
    try {
      for await (const chunk of chunks) {
        const held = Buffer.concat([tail, chunk]);
        hash.update(held.subarray(0, -TAIL_BYTES));
        tail = held.subarray(-TAIL_BYTES);
        yield chunk;
      }
    } catch (error) {
      readFailure = error;
      throw error;
    }
  }
  const foreign = (): WeftError => new WeftError('invalid', 'this is no Weft backup, or its start is damaged');
  const entries = extract();
  const fed = pipeline(Readable.from(hashed(), { objectMode: false }), entries);
  fed.catch(() => {});
  let begun = false;
  try {
    for await (const entry of entries) {
      const { name, size = 0 } = entry.header;
      if (!begun && name !== NAMES.header && name !== NAMES.failure) throw foreign();
      begun = true;
      if (size > MOST_ENTRY_BYTES) throw damaged(`${quote(name)} is too large`);
      const data = await buffer(entry);
      if (name !== NAMES.checksum) yield decode(name, data);
    }
    await fed;
  } catch (error) {
    if (error instanceof WeftError) throw error;
    throw readFailure ?? (begun ? damaged(messageOf(error)) : foreign());
  } finally {
    entries.destroy();
  }
  if (!begun) throw foreign();
  if (!tail.equals(tailFor(hash.digest('hex')))) throw damaged('its checksum does not match');
}

/** Reads a whole backup, and throws unless it is sound. `onHeader` may refuse it early. */
export async function verifyBackup(
  chunks: AsyncIterable<Uint8Array>,
  onHeader?: (header: BackupHeader) => Promise<unknown>,
): Promise<BackupInfo> {
  let header: BackupHeader | undefined;
  let missing: BackupInfo['missing'] | undefined;
  let rows = 0;
  let wholeBlobs = 0;
  let last = { id: '', end: 0 };
  for await (const piece of readBackup(chunks)) {
    if (piece.kind === 'header') {
      header = piece.header;
      await onHeader?.(header);
    } else if (piece.kind === 'rows') rows += piece.rows.length;
    else if (piece.kind === 'summary') missing = piece.missing;
    else {
      const { blob, offset, data } = piece;
      if (offset !== (last.id === blob.id ? last.end : 0)) throw damaged(`a part of blob ${blob.id} is out of place`);
      last = { id: blob.id, end: offset + data.length };
      if (last.end === blob.bytes) wholeBlobs++;
    }
  }
  if (!header || !missing || rows !== header.rows || wholeBlobs + missing.length !== header.blobs)
    throw damaged('it does not hold all that it lists');
  return { ...header, missing };
}
