import { codeOf, invalidField, quote } from '../resources/errors.js';
import { collectionPath, type Kind, type PutBody, type RecordOf } from '../resources/kind.js';
import { DNS_LABEL } from '../resources/names.js';
import type { CallOptions, Request, Transport } from './transport.js';
import { type WatchEvent, watchEvents } from './watch.js';

export interface ReadOptions extends CallOptions {
  /** Have a quorum confirm the read. */
  linearizable?: boolean;
}

export interface ListOptions extends ReadOptions {
  labels?: Record<string, string>;
}

export interface WatchOptions extends CallOptions {
  labels?: Record<string, string>;
  /** A list's revision, or an event's id. Default: now. */
  after?: string;
}

export interface WriteOptions extends CallOptions {
  /** Only if the record still has this ETag, from `read`. */
  ifMatch?: string;
  /** Default: a new one for each call. Give your own to make a repeat safe across a restart of your program. */
  idempotencyKey?: string;
}

export interface PutOptions extends WriteOptions {
  createOnly?: boolean;
}

export function segment(field: string, name: string): string {
  if (DNS_LABEL.test(name)) return name;
  throw invalidField(
    field,
    `${quote(name)} is not a DNS label: use up to 63 of a-z, 0-9 and "-", with no "-" at either end`,
  );
}

/** The gateway asks a registry, or a server of weights, before it answers a write of such a record. */
export function lookupMs(records: readonly unknown[]): number {
  const namesRegistry = (record: unknown): boolean => {
    const { image = '', driverImage = '', profiles, chart } = Object(Object(record).spec);
    return (profiles ?? chart) !== undefined || /[/:@]/.test(`${image}${driverImage}`);
  };
  return records.some(namesRegistry) ? 22_000 : 0;
}

function labelQuery(labels: Record<string, string> = {}): string[] {
  return Object.entries(labels).map((pair) => pair.join('='));
}

/** The records of one kind, in the cluster or in one project. */
export class Collection<K extends Kind> {
  readonly #path: string;

  constructor(
    protected readonly transport: Transport,
    kind: K,
    project?: string,
  ) {
    this.#path = collectionPath(kind, project === undefined ? undefined : segment('project', project));
  }

  /** Every page. `revision` is the first page's, so a watch from it misses nothing. */
  async list({ labels, linearizable, signal }: ListOptions = {}): Promise<{ items: RecordOf<K>[]; revision: string }> {
    type Page = { items: RecordOf<K>[]; revision: string; next?: string };
    const query = { label: labelQuery(labels), consistency: linearizable ? 'linearizable' : undefined };
    const page = (after?: string): Promise<Page> =>
      this.transport.json({ method: 'GET', path: this.#path, query: { ...query, after }, signal });
    const first = await page();
    for (let { next } = first; next !== undefined; ) {
      const more = await page(next);
      first.items.push(...more.items);
      next = more.next;
    }
    return { items: first.items, revision: first.revision };
  }

  async get(name: string, options?: ReadOptions): Promise<RecordOf<K>> {
    return (await this.read(name, options)).record;
  }

  /** The record with its ETag, and the revision of the view that it came from. */
  async read(
    name: string,
    { linearizable, signal }: ReadOptions = {},
  ): Promise<{ record: RecordOf<K>; etag: string; revision: string }> {
    const query = { consistency: linearizable ? 'linearizable' : undefined };
    const { text, header } = await this.transport.send({ method: 'GET', path: this.pathOf(name), query, signal });
    return { record: JSON.parse(text), etag: header('etag') ?? '', revision: header('weft-revision') ?? '' };
  }

  async put(name: string, body: PutBody<K>, options: PutOptions = {}): Promise<RecordOf<K>> {
    return this.write('PUT', this.pathOf(name), body, options);
  }

  /** Reads, edits and writes back with compare-and-set, and starts over if someone else got in between. */
  async update(
    name: string,
    edit: (record: RecordOf<K>) => PutBody<K>,
    { signal }: CallOptions = {},
  ): Promise<RecordOf<K>> {
    for (let attempt = 1; ; attempt++) {
      const { record, etag } = await this.read(name, { signal });
      try {
        return await this.put(name, { labels: record.labels, ...edit(record) }, { ifMatch: etag, signal });
      } catch (error) {
        if (codeOf(error) !== 'precondition_failed' || attempt === 50) throw error;
      }
    }
  }

  /** A microVM stays listed until its host has removed it. */
  async delete(name: string, options: WriteOptions = {}): Promise<void> {
    await this.write('DELETE', this.pathOf(name), undefined, options);
  }

  /** Ends when `signal` aborts. Throws `revision_gone` if it fell too far behind: then list again. */
  watch({ labels, after, signal }: WatchOptions = {}): AsyncGenerator<WatchEvent<RecordOf<K>>> {
    return watchEvents(
      this.transport,
      { method: 'GET', path: this.#path, query: { watch: true, label: labelQuery(labels) }, signal },
      after,
    );
  }

  /** Yields the record now and after each change. Ends when it is deleted, or when `signal` aborts. */
  async *follow(name: string, { signal }: CallOptions = {}): AsyncGenerator<RecordOf<K>> {
    while (!signal?.aborted) {
      try {
        const { record, revision } = await this.read(name, { signal });
        yield record;
        for await (const event of this.watch({ after: revision, signal })) {
          if (event.record.name !== name) continue;
          if (event.type === 'delete') return;
          yield event.record;
        }
      } catch (error) {
        if (codeOf(error) === 'not_found' || signal?.aborted) return;
        if (codeOf(error) !== 'revision_gone') throw error;
      }
    }
  }

  protected pathOf(name: string): string {
    return `${this.#path}/${segment('name', name)}`;
  }

  protected write<Body>(method: Request['method'], path: string, body: unknown, options: PutOptions): Promise<Body> {
    const { ifMatch, createOnly, idempotencyKey, signal } = options;
    const headers = {
      'if-match': ifMatch,
      'if-none-match': createOnly ? '*' : undefined,
      'idempotency-key': idempotencyKey,
    };
    return this.transport.json({ method, path, body, headers, signal, extraMs: lookupMs([body]) });
  }
}
