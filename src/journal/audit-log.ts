import { closeSync, existsSync, fstatSync, openSync, readSync, renameSync, writeFileSync } from 'node:fs';
import { messageOf } from '../resources/errors.js';
import type { AuditLine } from '../resources/journal.js';
import { MiB } from '../resources/quantity.js';
import type { Log } from '../runtime/log.js';
import { Notifier } from '../runtime/waiting.js';

const KEPT_FILES = 4;

/** Newest first. */
export function auditFiles(file: string): string[] {
  return [file, ...Array.from({ length: KEPT_FILES }, (_, age) => `${file}.${age + 1}`)];
}

function endsMidLine(fd: number, size: number): boolean {
  const last = Buffer.alloc(1);
  return size > 0 && readSync(fd, last, 0, 1, size - 1) === 1 && last.toString() !== '\n';
}

/** One JSON line for every audited call, in `file` and then `file.1` to `file.4`. */
export class AuditLog {
  /** Told each line, also one that the file could not take. */
  readonly written = new Notifier<{ time: string; line: string }>();
  #fd: number | undefined;
  #bytes = 0;
  /** A full disk or a loss of power can cut a line off. The next must not be lost by being joined to it. */
  #mayBeTorn = false;
  readonly #waiting: string[] = [];
  #flushed: Promise<void> | undefined;
  #time = { ms: 0, text: '' };

  constructor(
    private readonly file: string,
    private readonly log: Log,
    private readonly fileBytes = 32 * MiB,
  ) {}

  /** Resolves once the line is in the file, or in the log if that failed. The lines of one commit share one write. */
  write(entry: Omit<AuditLine, 'time'>): Promise<void> {
    const time = this.#now();
    const line = JSON.stringify({ format: 1, time, ...entry });
    this.written.notify({ time, line });
    this.#waiting.push(line);
    this.#flushed ??= new Promise((resolve) => process.nextTick(() => resolve(this.#flush())));
    return this.#flushed;
  }

  close(): void {
    this.#flush();
    this.#closeFile();
  }

  #now(): string {
    const ms = Date.now();
    if (ms !== this.#time.ms) this.#time = { ms, text: new Date(ms).toISOString() };
    return this.#time.text;
  }

  #flush(): void {
    const lines = this.#waiting.splice(0);
    this.#flushed = undefined;
    if (lines.length === 0) return;
    try {
      if (this.#bytes >= this.fileBytes) this.#rotate();
      if (this.#fd === undefined) {
        this.#fd = openSync(this.file, 'a+', 0o600);
        this.#bytes = fstatSync(this.#fd).size;
        this.#mayBeTorn = true;
      }
      const gap = this.#mayBeTorn && endsMidLine(this.#fd, fstatSync(this.#fd).size) ? '\n' : '';
      const bytes = Buffer.from(`${gap}${lines.join('\n')}\n`);
      writeFileSync(this.#fd, bytes);
      this.#bytes += bytes.length;
      this.#mayBeTorn = false;
    } catch (error) {
      this.#mayBeTorn = true;
      // The writes have been committed, so their callers must still hear of them.
      for (const line of lines)
        this.log.error({ audit: JSON.parse(line), cause: messageOf(error) }, 'cannot write the audit log');
    }
  }

  #closeFile(): void {
    if (this.#fd !== undefined) closeSync(this.#fd);
    this.#fd = undefined;
    this.#bytes = 0;
  }

  #rotate(): void {
    this.#closeFile();
    for (const [age, from] of [...auditFiles(this.file).entries()].slice(0, -1).reverse())
      if (existsSync(from)) renameSync(from, `${this.file}.${age + 1}`);
  }
}
