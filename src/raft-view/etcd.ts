import { noop } from 'cockatiel';
import {
  Etcd3,
  type IMember,
  type IRangeRequest,
  type IRangeResponse,
  type ITxnRequest,
  type ITxnResponse,
  type IWatchResponse,
} from 'etcd3';
import { hostPort } from '../resources/addressing.js';
import type { Endpoint } from '../runtime/listen.js';
import type { MutualTls } from '../runtime/pki.js';

export interface MemberStatus {
  /** Ids are 64-bit, so they stay strings. */
  id: string;
  leader: string;
  revision: number;
  fileBytes: number;
  usedBytes: number;
  /** Whether this member has raised the alarm that stops all writes. */
  outOfSpace: boolean;
  /** The ids of the others that have, present members or not. */
  othersOutOfSpace: string[];
}

export interface Member {
  id: string;
  /** Empty until it has started. */
  name: string;
  /** Where its peers reach it. */
  url: string;
  learner: boolean;
}

const CHANGE_MS = 5000;
const SLOW_CALL_MS = 120_000;
const EVERYTHING = Buffer.from([0]);

function within(timeoutMs: number): { deadline: number } {
  return { deadline: Date.now() + timeoutMs };
}

function toMember({ ID, name, peerURLs, isLearner }: IMember): Member {
  return { id: ID, name, url: peerURLs[0] ?? '', learner: isLearner };
}

function connect({ address, port }: Endpoint, serverName: string, tls: MutualTls): Etcd3 {
  return new Etcd3({
    hosts: `https://${hostPort(address, port)}`,
    credentials: {
      rootCertificate: Buffer.from(tls.ca),
      certChain: Buffer.from(tls.cert),
      privateKey: Buffer.from(tls.key),
    },
    // The library's own retry can apply a write twice, and its circuit breaker blocks for 5 s.
    faultHandling: { global: noop, host: () => noop },
    grpcOptions: {
      'grpc.ssl_target_name_override': serverName,
      'grpc.enable_http_proxy': 0,
      'grpc.enable_channelz': 0,
      'grpc.max_receive_message_length': -1,
      'grpc.initial_reconnect_backoff_ms': 100,
      'grpc.max_reconnect_backoff_ms': 500,
    },
  });
}

/** One etcd member. Every call has a deadline, and no write is retried. */
export class Etcd {
  #current: { client: Etcd3; cert: string };
  #previous: Etcd3 | undefined;
  #closed = false;

  constructor(
    private readonly endpoint: Endpoint,
    private readonly serverName: string,
    private readonly tls: MutualTls,
  ) {
    this.#current = { client: connect(endpoint, serverName, tls), cert: tls.cert };
  }

  get #client(): Etcd3 {
    if (this.#current.cert !== this.tls.cert && !this.#closed) {
      // Closing fails calls that have not been sent yet, so a client stays open until the renewal after the next.
      this.#previous?.close();
      this.#previous = this.#current.client;
      this.#current = { client: connect(this.endpoint, this.serverName, this.tls), cert: this.tls.cert };
    }
    return this.#current.client;
  }

  range(request: IRangeRequest, timeoutMs: number): Promise<IRangeResponse> {
    const deadline = within(timeoutMs);
    const read = (): Promise<IRangeResponse> => this.#client.kv.range(request, deadline);
    // etcd fails the reads that are under way when leadership moves, even in good order.
    return read().catch((error) => (String(error).includes('leader changed') ? read() : Promise.reject(error)));
  }

  txn(request: ITxnRequest, timeoutMs: number): Promise<ITxnResponse> {
    return this.#client.kv.txn(request, within(timeoutMs));
  }

  async status(timeoutMs: number): Promise<MemberStatus> {
    const { header, leader, dbSize, dbSizeInUse, errors } = await this.#client.maintenance.status(within(timeoutMs));
    const id = header.member_id;
    const alarmed = errors.flatMap((error) => /memberID:\s*(\d+)\s+alarm:\s*NOSPACE/.exec(error)?.[1] ?? []);
    return {
      id,
      leader,
      revision: Number(header.revision),
      fileBytes: Number(dbSize),
      usedBytes: Number(dbSizeInUse),
      outOfSpace: alarmed.includes(id),
      othersOutOfSpace: alarmed.filter((each) => each !== id),
    };
  }

  async members(): Promise<Member[]> {
    const { members } = await this.#client.cluster.memberList({}, within(2000));
    return members.map(toMember);
  }

  /** Gives all members, the new one included. */
  async addLearner(url: string): Promise<Member[]> {
    const { members } = await this.#client.cluster.memberAdd({ peerURLs: [url], isLearner: true }, within(CHANGE_MS));
    return members.map(toMember);
  }

  /** etcd refuses while the learner is behind. */
  async promote(id: string): Promise<void> {
    await this.#client.cluster.memberPromote({ ID: id }, within(CHANGE_MS));
  }

  async moveMember(id: string, url: string): Promise<void> {
    await this.#client.cluster.memberUpdate({ ID: id, peerURLs: [url] }, within(CHANGE_MS));
  }

  async removeMember(id: string): Promise<void> {
    await this.#client.cluster.memberRemove({ ID: id }, within(CHANGE_MS));
  }

  /** Only the leading member takes this call. */
  async moveLeadershipTo(id: string): Promise<void> {
    await this.#client.maintenance.moveLeader({ targetID: id }, within(2000));
  }

  /** Drops all history before `revision`, on every member. */
  async compact(revision: number): Promise<void> {
    await this.#client.kv.compact({ revision, physical: true }, within(SLOW_CALL_MS)).catch((error) => {
      if (!String(error).includes('has been compacted')) throw error;
    });
  }

  async defragment(): Promise<void> {
    await this.#client.maintenance.defragment(within(SLOW_CALL_MS));
  }

  async clearSpaceAlarm(id: string): Promise<void> {
    await this.#client.maintenance.alarm({ action: 'Deactivate', alarm: 'Nospace', memberID: id }, within(2000));
  }

  /**
   * Watches every key from `revision` until the stream breaks or `signal` aborts. This uses the raw stream, because
   * the library's watcher loses events when it reconnects.
   */
  async watch(
    revision: number,
    onEvents: (events: IWatchResponse['events']) => void,
    signal: AbortSignal,
  ): Promise<'compacted' | 'ended'> {
    const stream = await this.#client.watchClient.watch();
    const cancel = (): void => stream.cancel();
    signal.addEventListener('abort', cancel);
    try {
      return await new Promise((resolve, reject) => {
        stream.on('error', (error) => (signal.aborted ? resolve('ended') : reject(error)));
        stream.on('end', () => resolve('ended'));
        stream.on('data', (response) => {
          try {
            if (Number(response.compact_revision) > 0) resolve('compacted');
            else if (response.canceled) resolve('ended');
            else if (!signal.aborted) onEvents(response.events);
          } catch (error) {
            reject(error);
          }
        });
        if (signal.aborted) resolve('ended');
        else stream.write({ create_request: { key: EVERYTHING, range_end: EVERYTHING, start_revision: revision } });
      });
    } finally {
      signal.removeEventListener('abort', cancel);
      cancel();
    }
  }

  close(): void {
    this.#closed = true;
    this.#previous?.close();
    this.#current.client.close();
  }
}
