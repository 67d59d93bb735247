// What has happened lately. Events are the same in every DC. Audit lines and counts of calls are each gateway's own, and are gathered when asked for.

import { join } from 'node:path';
import { z } from 'zod';
import { changesTo } from '../raft-view/history.js';
import type { View } from '../raft-view/view.js';
import type { AgentConfig } from '../resources/config.js';
import { WeftError } from '../resources/errors.js';
import type { Demand } from '../resources/invocation.js';
import { type Activity, type AuditLine, type AuditPage, auditLineSchema } from '../resources/journal.js';
import { startLoop } from '../runtime/waiting.js';
import { pointsOf } from './activity.js';
import { type AuditQuestion, auditQuestionSchema, searchAudit } from './audit-search.js';
import { CallCounts, countsSchema, STEP_MS, stepOf } from './call-counts.js';
import { EventLog } from './event-log.js';

const ROUTES = { audit: '/v1/audit', counts: '/v1/call-counts' };
/** Within the time after which a client gives up on a read. */
const ASK_MS = 2000;
const SAMPLE_MS = 500;
/** One may read all the files. The last place is kept for cluster admins. */
const MOST_SEARCHES = 4;

const countsQuestionSchema = z.object({ ids: z.array(z.string()), since: z.number() });
const shareSchema = z.object({ startedAt: z.number(), counts: z.array(countsSchema) });

export interface JournalOptions {
  config: AgentConfig;
  view: View;
  peers: {
    healthOf(dc: string): object | undefined;
    ask(dc: string, path: string, question: object, timeoutMs: number, signal: AbortSignal): Promise<unknown>;
  };
  queues: Record<'waiting' | 'stored', () => Demand[]>;
  signal: AbortSignal;
}

export class Journal {
  readonly events: EventLog;
  readonly counts = new CallCounts();
  readonly auditFile: string;
  readonly #startedAt = Date.now();
  #searches = 0;

  constructor(private readonly options: JournalOptions) {
    const { config, view, signal } = options;
    this.events = new EventLog(view, signal);
    this.auditFile = join(config.dataDir, 'audit.log');
    startLoop(() => this.#sampleQueues(), { everyMs: SAMPLE_MS * view.slowness, signal, onError: () => {} });
    const stopListening = view.changed.listen((commit) => {
      // A backlog is not of this step, and the gateways that saw it in time have counted it.
      if (!commit || !view.fresh) return;
      for (const { before, after } of [...changesTo('functions', commit), ...changesTo('models', commit)]) {
        const was = before?.row.status.ready ?? 0;
        if (after && after.row.status.ready !== was)
          this.counts.noteReplicas(after.row.internal.uid, was, after.row.status.ready);
      }
    });
    signal.addEventListener('abort', stopListening);
  }

  readonly peerHandlers = {
    [ROUTES.audit]: (question: unknown): Promise<object> => this.#search(auditQuestionSchema.parse(question)),
    [ROUTES.counts]: async (question: unknown): Promise<object> => {
      const { ids, since } = countsQuestionSchema.parse(question);
      return [this.#share(ids, since)];
    },
  };

  async audit(question: AuditQuestion): Promise<AuditPage> {
    const [own, { items, missing }] = await Promise.all([
      this.#search(question),
      this.#askOthers(ROUTES.audit, question, auditLineSchema),
    ]);
    const merged = [...own, ...items].sort((a, b) => Date.parse(a.time) - Date.parse(b.time));
    return { items: merged.slice(-question.limit), missing };
  }

  /** Of what is counted under any of `ids`. It begins no earlier than a gateway can tell, and its last step is still under way. */
  async activity(ids: string[], readyNow: number, spanMs: number): Promise<Activity> {
    const to = stepOf(Date.now());
    const since = stepOf(to - spanMs) + STEP_MS;
    const { items, missing } = await this.#askOthers(ROUTES.counts, { ids, since }, shareSchema);
    const shares = [this.#share(ids, since), ...items];
    const from = Math.max(since, stepOf(Math.min(to, ...shares.map(({ startedAt }) => startedAt))));
    const counts = shares.flatMap((share) => share.counts);
    return { stepSeconds: STEP_MS / 1000, points: pointsOf(counts, from, to, readyNow), missing };
  }

  #share(ids: string[], since: number): z.output<typeof shareSchema> {
    return { startedAt: this.#startedAt, counts: this.counts.read(ids, since) };
  }

  async #search(question: AuditQuestion): Promise<AuditLine[]> {
    if (this.#searches >= MOST_SEARCHES - (question.project === undefined ? 0 : 1))
      throw new WeftError('unavailable', `this gateway is searching its audit log ${this.#searches} times already`);
    this.#searches++;
    return searchAudit(this.auditFile, question).finally(() => this.#searches--);
  }

  async #askOthers<Item>(
    path: string,
    question: object,
    item: z.ZodType<Item>,
  ): Promise<{ items: Item[]; missing: string[] }> {
    const { config, peers, view, signal } = this.options;
    const others = config.dcs.map(({ name }) => name).filter((name) => name !== config.dc);
    const ask = async (dc: string): Promise<Item[] | undefined> =>
      peers.healthOf(dc) && z.array(item).parse(await peers.ask(dc, path, question, ASK_MS * view.slowness, signal));
    const answers = await Promise.all(others.map((dc) => ask(dc).catch(() => undefined)));
    return { items: answers.flatMap((each) => each ?? []), missing: others.filter((_, at) => !answers[at]) };
  }

  #sampleQueues(): void {
    for (const where of ['waiting', 'stored'] as const) {
      const sums = new Map<string, number>();
      for (const { pool, calls } of this.options.queues[where]()) sums.set(pool, (sums.get(pool) ?? 0) + calls);
      for (const [pool, calls] of sums) if (calls > 0) this.counts.noteQueue(pool, where, calls);
    }
  }
}
