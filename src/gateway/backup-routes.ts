import { z } from 'zod';
import { type BlobUse, blobsInUse } from '../control/images.js';
import { refuseWhileRestoring } from '../control/restore.js';
import type { BlobStore } from '../jetstream/blob-store.js';
import type { Entry } from '../raft-view/state.js';
import { BACKUP_FORMAT, type BackupInfo, backupRowSchema, backupTables, ROWS_PER_ENTRY } from '../resources/backup.js';
import { listSome, messageOf, WeftError } from '../resources/errors.js';
import type { Blob } from '../resources/image-source.js';
import { MiB } from '../resources/quantity.js';
import { STORE_FORMAT, type Table } from '../resources/stored.js';
import { type BackupPiece, writeBackup } from '../runtime/backup-file.js';
import { randomId } from '../runtime/secrets.js';
import { version } from '../runtime/version.js';
import type { Call, Operation, Reply, Services } from './operation.js';
import { flagSchema } from './request-input.js';

const ENTRY_BYTES = MiB / 2;
/** Short enough to answer before a client takes this gateway for silent. */
const CONFIRM_MS = 1200;

const querySchema = z.strictObject({
  withoutQuorum: flagSchema.describe("Take what this appliance's view has, and whatever blobs can be read."),
});

interface Snapshot {
  revision: number;
  confirmed: boolean;
  keyIds: string[];
  tables: { table: Table; entries: Entry[] }[];
  uses: BlobUse[];
}

/** Rows never change in place, so a list of them is a copy of the state. */
function takeSnapshot({ view, pki }: Services, confirmed: boolean): Snapshot {
  const sealed = [
    ...view.all('secrets').map(({ row }) => row.internal.data),
    ...view.all('replies').map(({ row }) => row.outcome),
  ];
  return {
    revision: view.revision,
    confirmed,
    // The current one even if nothing is sealed: it stands for the CAs that the hosts' certificates are from.
    keyIds: [...new Set([pki.keyring.current, ...sealed.map(({ keyId }) => keyId)])],
    tables: backupTables.map((table) => ({ table, entries: view.all(table) })),
    uses: [...blobsInUse(view).values()],
  };
}

function* rowPieces({ tables }: Snapshot): Generator<BackupPiece> {
  for (const { table, entries } of tables) {
    let rows = [];
    let bytes = 0;
    for (const [index, { id, row, bytes: size }] of entries.entries()) {
      rows.push(backupRowSchema.parse({ table, id, row }));
      bytes += size;
      if (rows.length < ROWS_PER_ENTRY && bytes < ENTRY_BYTES && index < entries.length - 1) continue;
      yield { kind: 'rows', rows };
      rows = [];
      bytes = 0;
    }
  }
}

async function* piecesOf(snapshot: Snapshot, blobs: BlobStore, mayLack: boolean): AsyncGenerator<BackupPiece> {
  const { revision, confirmed, keyIds, tables } = snapshot;
  let storeAnswers = true;
  // If the store is gone, the blobs must not each wait for it.
  const isStored = async (blob: Blob): Promise<boolean> =>
    storeAnswers &&
    blobs.has(blob).catch((error) => {
      if (!mayLack) throw error;
      storeAnswers = false;
      return false;
    });
  const uses: BlobUse[] = [];
  for (const use of snapshot.uses) if (use.needed || (await isStored(use.blob))) uses.push(use);
  const entries = tables.flatMap((each) => each.entries);
  const header = {
    format: BACKUP_FORMAT,
    storeFormat: STORE_FORMAT,
    id: randomId(),
    createdAt: new Date().toISOString(),
    version,
    revision,
    confirmed,
    keyIds,
    rows: entries.length,
    rowBytes: entries.reduce((sum, { bytes }) => sum + bytes, 0),
    blobs: uses.length,
    blobBytes: uses.reduce((sum, { blob }) => sum + blob.bytes, 0),
  };
  yield { kind: 'header', header };
  yield* rowPieces(snapshot);
  const missing: BackupInfo['missing'] = [];
  for (const { blob, usedBy } of uses) {
    let offset = 0;
    try {
      for await (const data of mayLack && !(await isStored(blob)) ? [] : blobs.read(blob)) {
        yield { kind: 'part', blob, offset, data };
        offset += data.length;
      }
    } catch (error) {
      if (!mayLack)
        throw new WeftError(
          'unavailable',
          `cannot read the archive of ${listSome(usedBy)} (${messageOf(error)}). Try again, or use --without-quorum to go without it`,
        );
    }
    if (offset < blob.bytes) missing.push({ ...blob, usedBy: usedBy.slice(0, 20) });
  }
  yield { kind: 'summary', missing };
}

async function confirm({ view, replica }: Services): Promise<void> {
  if (!view.fresh) throw new WeftError('no_quorum', 'this appliance cannot reach a quorum');
  await replica.catchUp(CONFIRM_MS);
}

async function backUp({ services, query }: Call): Promise<Reply> {
  const mayLack = query(querySchema).withoutQuorum === 'true';
  const confirmed = await confirm(services).then(
    () => true,
    (error) => (mayLack ? false : Promise.reject(error)),
  );
  refuseWhileRestoring(services.view);
  const snapshot = takeSnapshot(services, confirmed);
  return {
    contentType: 'application/x-tar',
    open: async () => writeBackup(piecesOf(snapshot, services.blobs, mayLack)),
  };
}

export function backupRoutes(): Operation[] {
  return [
    {
      id: 'getBackup',
      tag: 'Cluster',
      method: 'get',
      path: '/api/v1/cluster/backup',
      summary: 'Every record at one revision, and every imported image, as one file',
      access: 'cluster-admin',
      audited: true,
      query: querySchema,
      answers: {
        200: { description: 'The backup. It is whole only if its checksum holds', stream: 'application/x-tar' },
      },
      handle: backUp,
    },
  ];
}
