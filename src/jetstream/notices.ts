import type { NatsConnection } from '@nats-io/transport-node';
import { z } from 'zod';
import { Notifier } from '../runtime/waiting.js';
import { queueSchema } from './call-store.js';
import type { Nats } from './connection.js';

const SUBJECT = 'weft.v1.notices';

const noticeSchema = z.discriminatedUnion('kind', [
  /** The entry `seq` is new, or can be taken again. */
  z.object({ kind: z.enum(['stored', 'waiting']), queue: queueSchema, seq: z.int() }),
  z.object({ kind: z.literal('ended'), scope: z.string(), id: z.string(), queue: queueSchema, seq: z.int() }),
  /** The entry of a call that has ended is out of its queue. */
  z.object({ kind: z.literal('removed'), seq: z.int() }),
]);

type Notice = z.output<typeof noticeSchema>;

/** Tells every agent, this one too, of a change in the request buffer. A notice can be lost, so it only saves time. */
export class Notices {
  readonly heard = new Notifier<Notice>();
  #subscribed: NatsConnection | undefined;

  constructor(
    private readonly nats: Nats,
    private readonly dc: string,
  ) {}

  /** To be repeated, since a subscription ends with its connection. */
  async subscribe(): Promise<NatsConnection> {
    const connection = await this.nats.connection();
    if (connection === this.#subscribed) return connection;
    this.#subscribed = connection;
    connection.subscribe(`${SUBJECT}.*`, {
      callback: (error, message) => {
        if (error || message.subject === `${SUBJECT}.${this.dc}`) return;
        const notice = parse(message.string());
        if (notice) this.heard.notify(notice);
      },
    });
    return connection;
  }

  tell(notice: Notice): void {
    this.heard.notify(notice);
    this.subscribe()
      .then((connection) => connection.publish(`${SUBJECT}.${this.dc}`, JSON.stringify(notice)))
      .catch(() => {});
  }
}

/** Undefined for what only a later release understands. */
function parse(text: string): Notice | undefined {
  try {
    return noticeSchema.parse(JSON.parse(text));
  } catch {
    return undefined;
  }
}
