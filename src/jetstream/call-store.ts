// The shape of stored calls. Every later release must read it: add optional fields, and change none.
// Records are rewritten by whichever agent takes the next step, so they keep the fields that it does not know.

import { z } from 'zod';
import type { BufferStreams, Message } from './buffer-streams.js';
import { Payloads } from './payloads.js';

export const queueSchema = z.looseObject({
  pool: z.uuid(),
  dc: z.string(),
  version: z.uuid().optional(),
  /** Its calls began on the warm path. */
  adopted: z.boolean().optional(),
});

/** The line before a stored body. */
export const requestHeadSchema = z.object({
  id: z.string(),
  project: z.string(),
  pool: z.string(),
  version: z.string().optional(),
  method: z.string(),
  path: z.string().optional(),
  headers: z.array(z.string()),
  bodyBytes: z.int(),
});

/** The line before a stored result. */
export const resultHeadSchema = z.object({ status: z.int(), headers: z.array(z.string()) });

const problemSchema = z.object({
  title: z.string(),
  status: z.int(),
  code: z.string(),
  detail: z.string(),
  errors: z.array(z.object({ field: z.string(), message: z.string() })).optional(),
});

const entrySchema = z.looseObject({
  /** The project's uid, so that a later project of the same name sees nothing of it. */
  scope: z.string(),
  id: z.uuid(),
  /** Times are milliseconds since 1970. */
  storedAt: z.number(),
  /** No attempt starts after it. */
  startBy: z.number(),
  /** A view that is behind this revision may not know the pool. */
  revision: z.number(),
  body: z.array(z.int()),
});

const recordSchema = z.looseObject({
  entry: entrySchema.extend({ queue: queueSchema, seq: z.int() }),
  /** The DC whose gateway took the call. */
  gateway: z.string(),
  /** Whether the result is kept although a caller gets it. */
  keep: z.boolean(),
  attempts: z.int(),
  /** The agent that is running it. The token names one attempt. */
  holder: z.looseObject({ dc: z.string(), token: z.string() }).optional(),
  /** Why the latest attempt failed, and when the next may start. */
  retry: z.looseObject({ cause: z.string(), at: z.number() }).optional(),
  /** With neither a result nor a problem, there is nothing to collect. */
  ended: z
    .object({ until: z.number(), result: z.array(z.int()).optional(), problem: problemSchema.optional() })
    .optional(),
});

/** Calls that want the same replicas, in the same DC. */
export type Queue = z.output<typeof queueSchema>;
/** A call's place in its queue, which it keeps until it has ended. It is void unless the call's record names it. */
export type Entry = CallRecord['entry'];
export type CallRecord = z.output<typeof recordSchema>;
export type CallKey = Pick<Entry, 'scope' | 'id'>;

export interface Found {
  record: CallRecord;
  seq: number;
}

const ANY_VERSION = 'any';
const ADOPTED = 'adopted';
const MOST_CONFLICTS = 20;

export function queueName({ pool, dc, version = ANY_VERSION, adopted }: Queue): string {
  return `${dc}.${pool}.${version}${adopted ? `.${ADOPTED}` : ''}`;
}

export function callName({ id, scope }: CallKey): string {
  return `${id}.${scope}`;
}

function parseQueue(name: string): Queue {
  const [dc = '', pool = '', version, kind] = name.split('.');
  return { pool, dc, version: version === ANY_VERSION ? undefined : version, adopted: kind === ADOPTED || undefined };
}

function jsonOf({ data }: Message): unknown {
  try {
    return JSON.parse(Buffer.from(data).toString());
  } catch {
    return undefined;
  }
}

function foundIn(message: Message): Found {
  return { record: recordSchema.parse(jsonOf(message)), seq: message.seq };
}

/** The queues, and each call's record, which alone says how the call stands. */
export class CallStore {
  readonly bodies: Payloads;
  readonly results: Payloads;

  constructor(
    readonly streams: BufferStreams,
    private readonly onUnreadable?: (seq: number) => void,
  ) {
    this.bodies = new Payloads(streams, 'bodies');
    this.results = new Payloads(streams, 'results');
  }

  async enqueue(queue: Queue, entry: z.output<typeof entrySchema>): Promise<Entry> {
    return { ...entry, queue, seq: await this.streams.append('queue', queueName(queue), JSON.stringify(entry)) };
  }

  /** The queue's first entry from `seq` on. One that cannot be read is passed over, and removed once it is old. */
  async peek(queue: Queue, seq: number): Promise<Entry | undefined> {
    const { queueMs, keepMs } = this.streams.settings;
    for (let from = seq; ; ) {
      const message = await this.streams.next('queue', queueName(queue), from);
      if (!message) return undefined;
      const entry = entrySchema.safeParse(jsonOf(message)).data;
      if (entry) return { ...entry, queue, seq: message.seq };
      this.onUnreadable?.(message.seq);
      if (Date.now() - message.at > queueMs + keepMs) await this.streams.remove('queue', message.seq);
      from = message.seq + 1;
    }
  }

  /** The entry goes last, so that whoever finds it can finish the job. */
  async dequeue({ body, seq }: Entry): Promise<void> {
    await this.bodies.remove(body);
    await this.streams.remove('queue', seq);
  }

  async depths(): Promise<{ queues: { queue: Queue; calls: number }[]; lastSeq: number }> {
    const { subjects, lastSeq } = await this.streams.count('queue', '>');
    return { queues: [...subjects].map(([name, calls]) => ({ queue: parseQueue(name), calls })), lastSeq };
  }

  /** A new leader may answer with an older record, or none. See `catchUp`. */
  async read(key: CallKey): Promise<Found | undefined> {
    const message = await this.streams.last('calls', callName(key));
    return message && foundIn(message);
  }

  /** The records of that id in all scopes. */
  async search(id: string): Promise<Found[]> {
    const all: Found[] = [];
    for (let seq = 1; ; ) {
      const message = await this.streams.next('calls', `${id}.*`, seq);
      if (!message) return all;
      all.push(foundIn(message));
      seq = message.seq + 1;
    }
  }

  /** After this, a read shows every record that was written before it. */
  async catchUp(): Promise<void> {
    await this.streams.append('calls', 'barrier', '');
  }

  /**
   * Replaces the record with what `change` makes of it, unless that is undefined, and gives the record as it then is.
   * `change` may be shown its own work, after a write whose answer was lost. `guess` saves the first read.
   */
  async update(
    key: CallKey,
    change: (record: CallRecord | undefined) => CallRecord | undefined,
    guess?: Found | 'none',
  ): Promise<Found | undefined> {
    let found = guess === 'none' ? undefined : (guess ?? (await this.read(key)));
    for (let conflicts = 0; conflicts < MOST_CONFLICTS; conflicts++) {
      const record = change(found?.record);
      if (!record) return found;
      const seq = await this.streams.replace('calls', callName(key), found?.seq ?? 0, JSON.stringify(record));
      if (seq !== undefined) return { record, seq };
      found = await this.read(key);
    }
    throw new Error(`the record of call ${key.id} keeps changing`);
  }

  forget({ seq }: Found): Promise<void> {
    return this.streams.remove('calls', seq);
  }
}
