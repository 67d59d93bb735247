// The calls that want a replica, gathered for the leader. Every agent can read the buffer's depth itself, but callers
// that wait at a gateway are known only there, so each gateway tells the leader.

import { z } from 'zod';
import { type Demand, demandSchema } from '../resources/invocation.js';
import { nameSchema } from '../resources/names.js';
import { Notifier, pause, startLoop } from '../runtime/waiting.js';

export const WAITING_ROUTE = '/v1/waiting';

const TELL_EVERY_MS = 1000;
/** A burst is told in a few messages, not one for each call. */
const BETWEEN_MS = 20;
const BELIEVED_MS = 3000;

const newsSchema = z.object({ from: nameSchema, waiting: z.array(demandSchema) });

interface DemandSource {
  readonly changed: Notifier;
  read(): Demand[];
}

interface BacklogOptions {
  dc: string;
  stored: DemandSource;
  waiting: DemandSource;
  slowness: number;
  /** Does nothing while this agent leads, or nobody does. */
  tellLeader(news: z.output<typeof newsSchema>, timeoutMs: number): Promise<unknown>;
  signal: AbortSignal;
}

export class ClusterBacklog implements DemandSource {
  readonly changed = new Notifier();
  readonly #heard = new Map<string, { waiting: Demand[]; at: number }>();

  constructor(private readonly options: BacklogOptions) {
    const { dc, stored, waiting, slowness, tellLeader, signal } = options;
    let toldOfSome = false;
    const tell = async (): Promise<void> => {
      const news = { from: dc, waiting: waiting.read() };
      if (news.waiting.length === 0 && !toldOfSome) return;
      toldOfSome = news.waiting.length > 0;
      await tellLeader(news, BELIEVED_MS * slowness).finally(() => pause(BETWEEN_MS, signal));
    };
    // What is lost is told again within a second.
    const loop = startLoop(tell, { everyMs: TELL_EVERY_MS, signal, onError: () => {} });
    stored.changed.listen(() => this.changed.notify());
    waiting.changed.listen(() => {
      loop.wake();
      this.changed.notify();
    });
  }

  read(): Demand[] {
    const { stored, waiting, slowness } = this.options;
    const recent = [...this.#heard.values()].filter(({ at }) => performance.now() - at < BELIEVED_MS * slowness);
    return [...stored.read(), ...waiting.read(), ...recent.flatMap((news) => news.waiting)];
  }

  /** Answers `WAITING_ROUTE`. */
  readonly hear = async (body: unknown): Promise<object> => {
    const { from, waiting } = newsSchema.parse(body);
    this.#heard.set(from, { waiting, at: performance.now() });
    this.changed.notify();
    return {};
  };
}
