// A gateway's sums on their way to the leader.

import { rename, rm } from 'node:fs/promises';
import { dirname } from 'node:path';
import { z } from 'zod';
import { messageOf } from '../resources/errors.js';
import {
  type UsageBatch,
  type UsageLine,
  type UsageSum,
  usageBatchSchema,
  usageSumSchema,
} from '../resources/stored-usage.js';
import { HOUR_MS, UsageLines } from '../resources/usage-lines.js';
import { readState, syncPath, writeState } from '../runtime/files.js';
import type { Log } from '../runtime/log.js';
import { randomId } from '../runtime/secrets.js';

/** So that a batch fits in one transaction, however full its periods are. */
const SUMS_PER_BATCH = 16;
/** Beyond this, a project's new hours are added to its latest. */
const MOST_SUMS = 1024;

const fileSchema = z.object({ batches: z.array(usageBatchSchema), open: z.array(usageSumSchema) });

type Owner = Pick<UsageSum, 'project' | 'uid'>;
type OpenSum = Omit<UsageSum, 'lines'> & { lines: UsageLines };

/** A batch never changes, and is on disk before it is first sent. So whoever repeats it repeats it exactly. */
export class UsageOutbox {
  readonly #sender = randomId();
  #serial = 0;
  #batches: UsageBatch[] = [];
  /** By the project's uid, oldest first. */
  readonly #open = new Map<string, OpenSum[]>();
  #openSums = 0;
  #unsaved = false;

  private constructor(
    private readonly file: string,
    private readonly log: Log,
  ) {}

  static async open(file: string, log: Log): Promise<UsageOutbox> {
    const outbox = new UsageOutbox(file, log);
    // A few seconds of usage are not worth the gateway, its DNS and its etcd member.
    const kept = await readState(file, fileSchema).catch(async (error) => {
      log.warn({ cause: messageOf(error) }, `unsent usage cannot be read, and is set aside as ${file}.damaged`);
      await rename(file, `${file}.damaged`).catch(() => {});
    });
    const { batches = [], open = [] } = kept ?? {};
    outbox.#batches = batches;
    for (const sum of open) for (const line of sum.lines) outbox.add(sum, sum.start, line);
    return outbox;
  }

  get isEmpty(): boolean {
    return this.#batches.length === 0 && this.#openSums === 0;
  }

  add({ project, uid }: Owner, at: number, line: UsageLine): void {
    const start = at - (at % HOUR_MS);
    const sums = this.#open.get(uid) ?? [];
    let sum = sums.findLast((each) => each.start === start) ?? (this.#openSums >= MOST_SUMS ? sums.at(-1) : undefined);
    if (!sum) {
      sum = { project, uid, start, lines: new UsageLines() };
      this.#open.set(uid, [...sums, sum]);
      this.#openSums++;
    }
    sum.lines.add(line);
    this.#unsaved = true;
  }

  /** Saves, and sends all that it has. It throws if `send` does, and keeps the rest. Calls must not overlap. */
  async flush(send: (batch: UsageBatch) => Promise<void>): Promise<void> {
    if (this.isEmpty) return;
    if (this.#batches.length > 0) await this.#sendBatches(send);
    const sums = this.#sums();
    this.#open.clear();
    this.#openSums = 0;
    while (sums.length > 0) {
      this.#batches.push({ sender: this.#sender, serial: ++this.#serial, sums: sums.splice(0, SUMS_PER_BATCH) });
      this.#unsaved = true;
    }
    await this.#sendBatches(send);
    // If this is undone by a crash, the batches come again, and the leader knows them.
    await rm(this.file, { force: true });
  }

  async save(): Promise<void> {
    if (!this.#unsaved) return;
    this.#unsaved = false;
    try {
      await writeState(this.file, { batches: this.#batches, open: this.#sums() });
    } catch (error) {
      this.#unsaved = true;
      this.log.warn({ cause: messageOf(error) }, 'cannot keep usage on disk');
      // The old file may list as open what is about to be sent, which a restart would count again.
      await rm(this.file, { force: true });
      await syncPath(dirname(this.file));
    }
  }

  #sums(): UsageSum[] {
    return [...this.#open.values()].flat().map((sum) => ({ ...sum, lines: sum.lines.all }));
  }

  async #sendBatches(send: (batch: UsageBatch) => Promise<void>): Promise<void> {
    await this.save();
    for (const batch of [...this.#batches]) {
      await send(batch);
      this.#batches.shift();
    }
  }
}
