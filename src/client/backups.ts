import { createInterface } from 'node:readline';
import {
  type BackupHeader,
  type RestoreProgress,
  type RestoreState,
  restoreProgressSchema,
} from '../resources/backup.js';
import { messageOf, WeftError } from '../resources/errors.js';
import type { CallOptions, Transport } from './transport.js';

/** A gateway waits up to 30 s for the blob store, and may have to a few times in a row. */
const BACKUP_SILENCE_MS = 120_000;
const RESTORE_SILENCE_MS = 30_000;

export class Backups {
  constructor(private readonly transport: Transport) {}

  /** The bytes of a backup file. Only its checksum shows that they are all there. */
  async take({
    withoutQuorum,
    signal,
  }: CallOptions & { withoutQuorum?: boolean | undefined } = {}): Promise<AsyncIterable<Uint8Array>> {
    const { body } = await this.transport.send({
      method: 'GET',
      path: '/api/v1/cluster/backup',
      query: { withoutQuorum },
      streamSilenceMs: BACKUP_SILENCE_MS,
      signal,
    });
    return body;
  }

  /** Throws what `restore` would, without the upload. `header` is the backup's first entry. */
  async check(header: BackupHeader, { signal }: CallOptions = {}): Promise<RestoreState> {
    const path = '/api/v1/cluster/restore/check';
    return (
      await this.transport.json<{ state: RestoreState }>({
        method: 'POST',
        path,
        body: header,
        repeatable: true,
        signal,
      })
    ).state;
  }

  /** `open` gives the backup file, and is called again for each retry. If this fails half-way, call it again. */
  async restore(
    open: () => AsyncIterable<Uint8Array>,
    { onProgress, signal }: CallOptions & { onProgress?: (progress: RestoreProgress) => void } = {},
  ): Promise<void> {
    const { body } = await this.transport.send({
      method: 'POST',
      path: '/api/v1/cluster/restore',
      upload: { type: 'application/x-tar', open },
      repeatable: true,
      streamSilenceMs: RESTORE_SILENCE_MS,
      signal,
    });
    let cause = 'the gateway ended its answer';
    try {
      for await (const line of createInterface({ input: body })) {
        const progress = restoreProgressSchema.parse(JSON.parse(line));
        if (progress.problem) throw new WeftError(progress.problem);
        onProgress?.(progress);
        if (progress.done) return;
      }
    } catch (error) {
      cause = messageOf(error);
    } finally {
      body.on('error', () => {}).destroy();
    }
    throw new WeftError('unavailable', `the restore was interrupted (${cause}): repeat it to finish it`);
  }
}
