import { createReadStream } from 'node:fs';
import { rm, statfs } from 'node:fs/promises';
import { join } from 'node:path';
import type { RestoreStep } from '../control/commands.js';
import { checkRestore } from '../control/restore.js';
import {
  type BackupHeader,
  type BackupInfo,
  backupHeaderSchema,
  type RestoreProgress,
  type RestoreState,
  restoreStateSchema,
} from '../resources/backup.js';
import { messageOf, WeftError } from '../resources/errors.js';
import { problemSchema } from '../resources/messages.js';
import { MiB, roundSize } from '../resources/quantity.js';
import { type BackupPiece, checkBackupFormat, readBackup, verifyBackup } from '../runtime/backup-file.js';
import { randomId } from '../runtime/secrets.js';
import { pause } from '../runtime/waiting.js';
import type { Call, Operation, Reply, Services } from './operation.js';
import { fillFile, uploadsFolder } from './uploads.js';

/** Long enough for an election. */
const STEP_PATIENCE_MS = 30_000;
const PROGRESS_EVERY_MS = 500;
/** The most that can arrive before the header says how much will. */
const FIRST_BYTES = 32 * MiB;

/** With room for the tar's own headers and the rows' ids. */
function mostBytesOf({ rows, rowBytes, blobs, blobBytes }: BackupHeader): number {
  return FIRST_BYTES + rowBytes + rows * 256 + blobs * 8192 + blobBytes * 1.001;
}

async function check({ view, replica, config, pki }: Services, header: BackupHeader): Promise<RestoreState> {
  checkBackupFormat(header);
  await replica.catchUp();
  const state = checkRestore(view, header, { view, config, keyring: pki.keyring });
  const { bavail, bsize } = await statfs(config.dataDir);
  // etcd is on the same disk, and the blobs will be there twice until the file is removed.
  const needed = mostBytesOf(header) + (state === 'new' ? header.blobBytes : 0);
  if (state !== 'done' && bavail * bsize < needed)
    throw new WeftError(
      'store_full',
      `the restore needs ${roundSize(needed)} of this appliance's data disk, which has ${roundSize(bavail * bsize)} free`,
    );
  return state;
}

/** Verifies the upload as it arrives, so that the answer can begin as soon as it has. */
function stage({ services, upload }: Call, file: string): Promise<BackupInfo> {
  const chunks = upload();
  return fillFile(file, (append) => {
    let room = FIRST_BYTES;
    async function* saved(): AsyncGenerator<Uint8Array> {
      for await (const chunk of chunks) {
        room -= chunk.length;
        if (room < 0) throw new WeftError('invalid', 'the backup is damaged: it is larger than it says');
        await append(chunk);
        yield chunk;
      }
    }
    return verifyBackup(saved(), async (header) => {
      await check(services, header);
      room += mostBytesOf(header) - FIRST_BYTES;
    });
  });
}

/** Returns the stage after it. Every step is safe to repeat, so it needs no idempotency key. */
async function take({ services, identity, need }: Call, step: RestoreStep, signal: AbortSignal): Promise<unknown> {
  const deadline = performance.now() + STEP_PATIENCE_MS;
  for (;;) {
    signal.throwIfAborted();
    try {
      const { status, body = {} } = await services.write({ identity, need, command: { op: 'restore', ...step } });
      if (status !== 200) throw new WeftError(problemSchema.parse(body));
      return Reflect.get(body, 'stage');
    } catch (error) {
      if (!(error instanceof WeftError && error.status === 503) || performance.now() > deadline) throw error;
      await pause(250, signal);
    }
  }
}

async function load(
  call: Call,
  file: string,
  info: BackupInfo,
  progress: RestoreProgress,
  signal: AbortSignal,
): Promise<void> {
  const { blobs } = call.services;
  if (info.blobs > info.missing.length) await blobs.prepare();
  const pieces = readBackup(createReadStream(file, { signal, highWaterMark: MiB }));
  async function* partsFrom(first: BackupPiece): AsyncGenerator<Uint8Array> {
    for (let piece: BackupPiece | undefined = first; piece?.kind === 'part'; piece = (await pieces.next()).value) {
      yield piece.data;
      progress.blobBytes += piece.data.length;
      if (piece.offset + piece.data.length === piece.blob.bytes) return;
    }
  }
  for await (const piece of pieces) {
    if (piece.kind === 'rows') {
      await take(call, { step: 'rows', backup: info.id, rows: piece.rows }, signal);
      progress.rows += piece.rows.length;
    }
    if (piece.kind !== 'part' || info.missing.some(({ id }) => id === piece.blob.id)) continue;
    // Only a blob that is skipped gets here with a later part.
    if (piece.offset > 0 || (await blobs.has(piece.blob))) progress.blobBytes += piece.data.length;
    else await blobs.put(piece.blob, partsFrom(piece));
  }
  await take(call, { step: 'end', backup: info.id }, signal);
}

/** Lines keep coming while a large blob is written, so that the caller can tell work from silence. */
async function* linesOf(progress: RestoreProgress, ending: Promise<RestoreProgress>): AsyncGenerator<string> {
  for (;;) {
    const last = await Promise.race([ending, pause(PROGRESS_EVERY_MS)]);
    yield `${JSON.stringify(last ?? progress)}\n`;
    if (last) return;
  }
}

/** `onOver` is called when the work has ended, which is after the answer has begun. */
async function restore(call: Call, onOver: () => void): Promise<Reply> {
  const file = join(uploadsFolder(call.services.config), randomId());
  const cleanUp = (): Promise<void> => rm(file, { force: true }).finally(onOver);
  const left = new AbortController();
  call.outgoing.on('close', () => left.abort());
  try {
    const info = await stage(call, file);
    const begin: RestoreStep = { step: 'begin', header: backupHeaderSchema.parse(info) };
    let reached = await take(call, begin, left.signal);
    while (reached === 'clearing') reached = await take(call, begin, left.signal);
    const progress = { rows: 0, blobBytes: 0 };
    const work = reached === 'loading' ? load(call, file, info, progress, left.signal) : Promise.resolve();
    const ending = work.finally(cleanUp).then(
      () => ({ ...progress, done: true }),
      (error) => {
        const failure = error instanceof WeftError ? error : new WeftError('internal', messageOf(error));
        return { ...progress, problem: failure.toProblem() };
      },
    );
    return { contentType: 'application/x-ndjson', open: async () => linesOf(progress, ending) };
  } catch (error) {
    await cleanUp();
    throw left.signal.aborted ? new WeftError('bad_request', 'the caller has left') : error;
  }
}

export function restoreRoutes(): Operation[] {
  let busy = false;
  return [
    {
      id: 'checkRestore',
      tag: 'Cluster',
      method: 'post',
      path: '/api/v1/cluster/restore/check',
      summary: 'Whether a backup could be restored here, from its first entry alone. It changes nothing',
      access: 'cluster-admin',
      keepsNoAnswer: true,
      body: backupHeaderSchema,
      answers: { 200: { description: 'It could', schema: restoreStateSchema } },
      handle: async ({ services, body }) => ({
        status: 200,
        body: { state: await check(services, await body(backupHeaderSchema)) },
      }),
    },
    {
      id: 'restoreBackup',
      tag: 'Cluster',
      method: 'post',
      path: '/api/v1/cluster/restore',
      summary: 'Fill a new cluster from a backup. A repeat finishes a restore that was interrupted',
      access: 'cluster-admin',
      keepsNoAnswer: true,
      upload: 'application/x-tar',
      answers: {
        200: {
          description: 'Begun. Each line is JSON with `rows` and `blobBytes` so far; the last has `done` or `problem`',
          stream: 'application/x-ndjson',
        },
      },
      handle: (call) => {
        if (busy) throw new WeftError('unavailable', 'this gateway is busy with a restore');
        busy = true;
        return restore(call, () => {
          busy = false;
        });
      },
    },
  ];
}
