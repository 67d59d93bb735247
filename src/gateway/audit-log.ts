import { closeSync, existsSync, fstatSync, openSync, renameSync, writeSync } from 'node:fs';
import { messageOf } from '../resources/errors.js';
import { MiB } from '../resources/quantity.js';
import type { Log } from '../runtime/log.js';
import { Notifier } from '../runtime/waiting.js';

const KEPT_FILES = 4;

/** Bodies are left out: they may hold secrets. */
export interface AuditEntry {
  dc: string;
  user: string;
  /** Who vouched for the caller. */
  issuer: string;
  subject: string;
  from: string | undefined;
  operation: string;
  method: string;
  path: string;
  status: number;
  revision: string | undefined;
}

/** One JSON line for every audited call, in `file` and then `file.1` to `file.4`. */
export class AuditLog {
  /** Told each line, also one that the file could not take. */
  readonly written = new Notifier<{ time: string; line: string }>();
  #fd: number | undefined;
  #bytes = 0;

  constructor(
    private readonly file: string,
    private readonly log: Log,
    private readonly fileBytes = 32 * MiB,
  ) {}

  write(entry: AuditEntry): void {
    const time = new Date().toISOString();
    const line = JSON.stringify({ format: 1, time, ...entry });
    this.written.notify({ time, line });
    try {
      if (this.#bytes >= this.fileBytes) this.#rotate();
      if (this.#fd === undefined) {
        this.#fd = openSync(this.file, 'a', 0o600);
        this.#bytes = fstatSync(this.#fd).size;
      }
      this.#bytes += writeSync(this.#fd, `${line}\n`);
    } catch (error) {
      // The write has been committed, so its caller must still hear of it.
      this.log.error({ audit: entry, cause: messageOf(error) }, 'cannot write the audit log');
    }
  }

  close(): void {
    if (this.#fd !== undefined) closeSync(this.#fd);
    this.#fd = undefined;
    this.#bytes = 0;
  }

  #rotate(): void {
    this.close();
    for (let age = KEPT_FILES - 1; age >= 0; age--) {
      const from = age === 0 ? this.file : `${this.file}.${age}`;
      if (existsSync(from)) renameSync(from, `${this.file}.${age + 1}`);
    }
  }
}
