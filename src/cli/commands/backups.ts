import { createReadStream } from 'node:fs';
import { type FileHandle, open, rename, rm, stat } from 'node:fs/promises';
import { basename, dirname, join } from 'node:path';
import type { BackupInfo } from '../../resources/backup.js';
import { codeOf, listSome, messageOf, WeftError } from '../../resources/errors.js';
import { MiB, roundSize } from '../../resources/quantity.js';
import { isOwnRecord } from '../../resources/stored.js';
import { readBackup, verifyBackup } from '../../runtime/backup-file.js';
import { syncPath } from '../../runtime/files.js';
import { randomId } from '../../runtime/secrets.js';
import { type Globals, openContext } from '../context.js';
import { print } from '../output.js';
import { progressLines, stopSignal, tell } from '../terminal.js';

type Progress = ReturnType<typeof progressLines>;

async function* readWithProgress(
  file: string,
  step: string,
  progress: Progress,
  signal?: AbortSignal,
): AsyncGenerator<Uint8Array> {
  try {
    const stats = await stat(file);
    if (!stats.isFile()) throw new Error('it is no ordinary file');
    let bytes = 0;
    for await (const chunk of createReadStream(file, { highWaterMark: MiB, signal })) {
      bytes += chunk.length;
      progress(step, `${roundSize(bytes)} of ${roundSize(stats.size)}`);
      yield chunk;
    }
  } catch (error) {
    throw new WeftError('environment', `cannot read ${file}: ${messageOf(error)}`);
  }
}

function report({ output }: Globals, info: BackupInfo, outcome: string, progress: Progress): void {
  const { id, createdAt, revision, rows, blobs, missing, confirmed } = info;
  progress(
    `${outcome}: backup ${id} of ${createdAt}, revision ${revision}; rows: ${rows}, images: ${blobs - missing.length}.`,
  );
  if (!confirmed) tell('warning: no quorum confirmed this backup, so it may lack the latest writes');
  for (const { usedBy } of missing) tell(`warning: it lacks the archive of ${listSome(usedBy)}`);
  print(output, { ...info, revision: String(revision) }, () => {});
}

async function download(chunks: AsyncIterable<Uint8Array>, file: FileHandle, progress: Progress): Promise<void> {
  let bytes = 0;
  for await (const chunk of chunks) {
    await file.appendFile(chunk);
    bytes += chunk.length;
    progress('Downloading the backup', roundSize(bytes));
  }
  await file.sync();
}

async function hasOwnRecords(file: string): Promise<boolean> {
  for await (const piece of readBackup(createReadStream(file)))
    if (piece.kind === 'rows' && piece.rows.some(({ table, id, row }) => isOwnRecord(table, id, row))) return true;
  return false;
}

export async function backUp(options: Globals & { out: string; withoutQuorum?: boolean }): Promise<void> {
  const { out, withoutQuorum } = options;
  const unwritable = (why: string): WeftError => new WeftError('environment', `cannot write ${out}: ${why}`);
  const existing = await stat(out).catch(() => undefined);
  if (out.endsWith('/') || existing?.isFile() === false) throw unwritable('it is no ordinary file');
  const { client } = await openContext(options);
  const signal = stopSignal();
  const progress = progressLines();
  const partial = join(dirname(out), `.${basename(out)}.${randomId()}.partial`);
  const file = await open(partial, 'wx', 0o600).catch((error) =>
    Promise.reject(unwritable(codeOf(error) === 'ENOENT' ? 'its folder does not exist' : messageOf(error))),
  );
  try {
    await download(await client.backups.take({ withoutQuorum, signal }), file, progress);
    const info = await verifyBackup(readWithProgress(partial, 'Verifying it', progress, signal));
    // The only DC founds an empty cluster when it loses its disk, and a nightly backup would then destroy the good one.
    if (existing?.size && !(await hasOwnRecords(partial)))
      throw new Error(
        `the cluster is empty, so ${out} is kept. If the cluster lost its data, restore it; if not, choose another --out`,
      );
    await rename(partial, out);
    await syncPath(dirname(out));
    report(options, info, `Wrote ${out}`, progress);
  } catch (error) {
    const why = signal.aborted ? 'interrupted' : messageOf(error);
    const noQuorum = !withoutQuorum && why.includes('cannot reach a quorum');
    throw new WeftError(
      'unavailable',
      `no backup was written: ${why}${noQuorum ? '. If the quorum is lost for good, use --without-quorum' : ''}`,
    );
  } finally {
    await file.close();
    await rm(partial, { force: true });
  }
}

export async function restore(options: Globals & { check?: boolean }, file: string): Promise<void> {
  const progress = progressLines();
  const info = await verifyBackup(readWithProgress(file, `Verifying ${file}`, progress));
  if (options.check) return report(options, info, 'It is sound', progress);
  const { client } = await openContext(options);
  const { missing: _, ...header } = info;
  if ((await client.backups.check(header)) === 'done')
    return report(options, info, 'Restored already, so nothing was changed', progress);
  await client.backups.restore(() => readWithProgress(file, 'Uploading it', progress), {
    onProgress: ({ rows, blobBytes }) =>
      progress('Restoring', `${rows} of ${info.rows} rows, ${roundSize(blobBytes)} of ${roundSize(info.blobBytes)}`),
  });
  report(options, info, 'Restored', progress);
  tell('Each host is Ready once it has reported: see "weft host ls", and then "weft host strays".');
  tell(
    'What was withdrawn since the backup is trusted again: remove those hosts, revoke those grants and change those secrets once more.',
  );
}
