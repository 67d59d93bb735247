// The request buffer's streams. They are read by asking each stream's leader, and have no consumers: making one takes a
// quorum and time, NATS may place it on a member that is down, and one can stall after an election.

import { JetStreamApiCodes, type JetStreamManager, jetstreamManager, StorageType } from '@nats-io/jetstream';
import { type NatsConnection, nanos } from '@nats-io/transport-node';
import { messageOf, WeftError } from '../resources/errors.js';
import { randomId } from '../runtime/secrets.js';
import { pause } from '../runtime/waiting.js';
import { MAKE_STREAM_MS, type Nats } from './connection.js';
import { apiCodeOf, BUFFER_STREAMS, isStoreFull, isStreamMissing, nameOf, prefixOf, type Stream } from './streams.js';

const ATTEMPT_MS = 2000;
/** A stream takes up to 7 s to get a new leader, and longer after a split vote. */
const PATIENCE_MS = 15_000;
/** Failures that are further apart than this are not one outage. */
const OUTAGE_GAP_MS = 5000;
const PROBE_MS = 1000;
/** How much longer than needed NATS keeps what it removes by age. */
export const SLACK_MS = 10_000;

interface BufferSettings {
  queueMs: number;
  keepMs: number;
  slowness: number;
}

export interface Message {
  seq: number;
  /** Without the stream's prefix. */
  subject: string;
  data: Uint8Array;
  /** When NATS stored it, in milliseconds since 1970. */
  at: number;
}

/** How many messages each subject had when the stream ended at `lastSeq`. */
interface Counts {
  subjects: Map<string, number>;
  lastSeq: number;
}

/** Every method goes on through a change of leader, and throws `unavailable` at once if NATS is plainly down. */
export class BufferStreams {
  readonly #managers = new WeakMap<NatsConnection, Promise<JetStreamManager>>();
  readonly #outages = new Map<Stream, { since: number; latest: number; cause: string }>();
  readonly #watched = new Set<Stream>();
  readonly #stopping = new AbortController();

  constructor(
    readonly nats: Nats,
    readonly settings: BufferSettings,
  ) {}

  /** Makes the streams, which takes every DC. From then on two are enough. */
  async prepare(): Promise<void> {
    await this.#try('queue', async () => {});
  }

  /** Ends all retrying. */
  close(): void {
    this.#stopping.abort();
  }

  /** Throws if any stream has been failing for longer than an election takes. */
  requireUp(): void {
    const down = BUFFER_STREAMS.find((stream) => this.#isDown(stream));
    if (down) throw unavailable(this.#outage(down)?.cause ?? down);
  }

  /** Gives the message's sequence number. However often it is sent, it is stored once. */
  append(stream: Stream, subject: string, data: Uint8Array | string): Promise<number> {
    const msgID = randomId();
    return this.#try(stream, async (manager) => {
      return (await manager.jetstream().publish(prefixOf(stream) + subject, data, { msgID })).seq;
    });
  }

  /** Undefined if the subject's message is no longer `seq` (0: none), which may be this very write's doing. */
  replace(stream: Stream, subject: string, seq: number, data: string): Promise<number | undefined> {
    const expect = { lastSubjectSequence: seq };
    const { StreamWrongLastSequence, StreamWrongLastSequenceUnknown } = JetStreamApiCodes;
    return this.#try(stream, async (manager) => {
      try {
        return (await manager.jetstream().publish(prefixOf(stream) + subject, data, { expect })).seq;
      } catch (error) {
        const code = apiCodeOf(error);
        if (code === StreamWrongLastSequence || code === StreamWrongLastSequenceUnknown) return undefined;
        throw error;
      }
    });
  }

  at(stream: Stream, seq: number): Promise<Message | undefined> {
    return this.#read(stream, { seq });
  }

  last(stream: Stream, subject: string): Promise<Message | undefined> {
    return this.#read(stream, { last_by_subj: prefixOf(stream) + subject });
  }

  /** The first message from `seq` on that matches. */
  next(stream: Stream, filter: string, seq: number): Promise<Message | undefined> {
    return this.#read(stream, { seq: Math.max(1, seq), next_by_subj: prefixOf(stream) + filter });
  }

  /** Safe to repeat. */
  remove(stream: Stream, seq: number): Promise<void> {
    return this.#try(stream, async (manager) => {
      await manager.streams.deleteMessage(nameOf(stream), seq, false).catch((error) => {
        if (!/no message found|message not found|sequence \d+ not found|EOF/.test(messageOf(error))) throw error;
      });
    });
  }

  count(stream: Stream, filter: string): Promise<Counts> {
    const prefix = prefixOf(stream);
    return this.#try(stream, async (manager) => {
      const { state, cluster } = await manager.streams.info(nameOf(stream), { subjects_filter: prefix + filter });
      if (this.nats.servers.length > 1 && !cluster?.leader) throw new Error('it has no leader');
      const subjects = Object.entries(state.subjects ?? {});
      return {
        subjects: new Map(subjects.map(([subject, count]) => [subject.slice(prefix.length), count])),
        lastSeq: state.last_seq,
      };
    });
  }

  #read(
    stream: Stream,
    query: { seq: number; next_by_subj?: string } | { last_by_subj: string },
  ): Promise<Message | undefined> {
    return this.#try(stream, async (manager) => {
      const found = await manager.streams.getMessage(nameOf(stream), query);
      if (!found) return undefined;
      return {
        seq: found.seq,
        subject: found.subject.slice(prefixOf(stream).length),
        data: found.data,
        at: found.time.getTime(),
      };
    });
  }

  async #open(connection: NatsConnection): Promise<JetStreamManager> {
    const { queueMs, keepMs, slowness } = this.settings;
    const manager = await jetstreamManager(connection, { checkAPI: false, timeout: ATTEMPT_MS * slowness });
    const agesMs = { queue: 0, calls: queueMs + keepMs, bodies: queueMs, results: keepMs };
    const make = async (stream: Stream): Promise<void> => {
      const name = nameOf(stream);
      const ageMs = agesMs[stream] && agesMs[stream] + SLACK_MS;
      const ages = { max_age: nanos(ageMs), duplicate_window: nanos(Math.min(ageMs || 60_000, 60_000)) };
      try {
        const { config } = await manager.streams.info(name);
        if (config.max_age !== ages.max_age) await manager.streams.update(name, ages);
      } catch (error) {
        if (!isStreamMissing(error)) throw error;
        const patient = await jetstreamManager(connection, { checkAPI: false, timeout: MAKE_STREAM_MS });
        await patient.streams.add({
          name,
          subjects: [`${prefixOf(stream)}>`],
          storage: StorageType.File,
          num_replicas: this.nats.servers.length,
          max_msgs_per_subject: stream === 'calls' ? 1 : -1,
          ...ages,
        });
      }
    };
    for (const stream of this.nats.makesStreams ? BUFFER_STREAMS : []) await make(stream);
    return manager;
  }

  #manager(connection: NatsConnection): Promise<JetStreamManager> {
    const known = this.#managers.get(connection);
    if (known) return known;
    const opened = this.#open(connection);
    this.#managers.set(connection, opened);
    opened.catch(() => this.#managers.delete(connection));
    return opened;
  }

  #outage(stream: Stream): { since: number; cause: string } | undefined {
    const outage = this.#outages.get(stream);
    return outage && performance.now() - outage.latest < OUTAGE_GAP_MS * this.settings.slowness ? outage : undefined;
  }

  #isDown(stream: Stream): boolean {
    const outage = this.#outage(stream);
    return outage !== undefined && performance.now() - outage.since > PATIENCE_MS * this.settings.slowness;
  }

  #noteFailure(stream: Stream, cause: string): void {
    const latest = performance.now();
    this.#outages.set(stream, { since: this.#outage(stream)?.since ?? latest, latest, cause });
  }

  /** So that no caller has to wait to find out that it goes on. */
  async #watchOutage(stream: Stream): Promise<void> {
    const { signal } = this.#stopping;
    if (this.#watched.has(stream)) return;
    this.#watched.add(stream);
    while (!signal.aborted && this.#outage(stream)) {
      await pause(PROBE_MS * this.settings.slowness, signal);
      try {
        const manager = await this.#manager(await this.nats.connection());
        await manager.streams.getMessage(nameOf(stream), { seq: 1 });
        this.#outages.delete(stream);
      } catch (error) {
        if (isStreamMissing(error)) this.#outages.delete(stream);
        else if (this.#outage(stream)) this.#noteFailure(stream, messageOf(error));
      }
    }
    this.#watched.delete(stream);
  }

  async #try<Result>(stream: Stream, work: (manager: JetStreamManager) => Promise<Result>): Promise<Result> {
    const { signal } = this.#stopping;
    const deadline = performance.now() + PATIENCE_MS * this.settings.slowness;
    for (;;) {
      if (signal.aborted) throw unavailable('the appliance is stopping');
      const connection = await this.nats.connection().catch((error) => Promise.reject(unavailable(messageOf(error))));
      try {
        const result = await work(await this.#manager(connection));
        this.#outages.delete(stream);
        return result;
      } catch (error) {
        const cause = messageOf(error);
        if (isStoreFull(error)) throw bufferFull();
        if (isStreamMissing(error)) this.#managers.delete(connection);
        this.#noteFailure(stream, cause);
        if (this.#isDown(stream) || performance.now() > deadline) {
          void this.#watchOutage(stream);
          throw unavailable(cause);
        }
        await pause(100 + Math.random() * 200);
      }
    }
  }
}

export function bufferFull(): WeftError {
  return new WeftError('unavailable', 'the request buffer is full: raise nats.storage on every appliance');
}

function unavailable(cause: string): WeftError {
  return new WeftError('unavailable', `the request buffer (NATS) does not answer: ${cause}`);
}
