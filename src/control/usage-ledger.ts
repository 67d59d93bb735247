// One project's usage over time: which period a moment belongs to, how periods age, and whose the GPU time is.

import type { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import type { ByGpuType, Held, Span, StoredHolding, StoredPeriod, UsageLine } from '../resources/stored-usage.js';
import { addByType, HOUR_MS, OTHER, type Room, UsageLines, usualRoom } from '../resources/usage-lines.js';

const DAY_MS = 24 * HOUR_MS;
/** Beside today, hours are kept for this many days. Beside this month, days and months are for this many months. */
const KEPT = { hour: 2, day: 2, month: 13 };
const MOST_POOLS = 128;

/** The start of the period that holds `at`, or of one that many `later`. */
export function startOf(span: Span, at: number, later = 0): number {
  if (span === 'month') return Date.UTC(new Date(at).getUTCFullYear(), new Date(at).getUTCMonth() + later);
  const length = span === 'hour' ? HOUR_MS : DAY_MS;
  return (Math.floor(at / length) + later) * length;
}

export function endOf({ span, start }: Pick<StoredPeriod, 'span' | 'start'>): number {
  return startOf(span, start, 1);
}

/** Its lines, with their shares of what was held. Calls that overlap on a replica divide its time between them. */
export function sharedOut({ lines, held = [] }: StoredPeriod): UsageLine[] {
  const callMs = new Map<string | undefined, number>();
  for (const line of lines) callMs.set(line.pool, (callMs.get(line.pool) ?? 0) + (line.callMs ?? 0));
  const pools = new Map(held.map((each) => [each.pool, { ...each, left: each.gpus }]));
  const shares = lines.map(({ pool: name, ...line }): UsageLine => {
    const pool = pools.get(name ?? '');
    if (!pool || !line.callMs) return line;
    const part = line.callMs / Math.max(pool.replicas, callMs.get(name) ?? 0);
    const gpuMs: ByGpuType = pool.gpus.map(([type, ms]) => [type, Math.floor(ms * part)]);
    pool.left = addByType(pool.left, gpuMs, -1);
    return { ...line, gpuMs };
  });
  const idle = [...pools.values()].map(({ pool, left }) => ({ model: pool, gpuMs: left.filter(([, ms]) => ms > 0) }));
  return [...shares, ...idle.filter(({ gpuMs }) => gpuMs.length > 0)];
}

interface Page {
  span: Span;
  start: number;
  lines: UsageLines;
  held: Map<string, Held>;
}

/** Changes are made to copies, which only `commit` stores. */
export class UsageLedger {
  readonly #stored = new Map<string, StoredPeriod>();
  readonly #changed = new Map<string, Page>();
  readonly #dropped: string[] = [];
  readonly #keptFrom: Record<Span, number>;
  #holding: StoredHolding | undefined;

  constructor(
    state: State,
    private readonly owner: { project: string; uid: string },
    private readonly now: number,
    private readonly room: Room = usualRoom,
  ) {
    for (const { id, row } of state.find('usage', 'uid', owner.uid)) {
      if (row.type === 'period') this.#stored.set(id, row);
      else if (row.type === 'holding') this.#holding = row;
    }
    this.#keptFrom = {
      hour: startOf('day', now, -KEPT.hour),
      day: startOf('month', now, -KEPT.day),
      month: startOf('month', now, -KEPT.month),
    };
  }

  get periods(): StoredPeriod[] {
    const unchanged = [...this.#stored].flatMap(([id, row]) => (this.#changed.has(id) ? [] : [row]));
    return [...unchanged, ...[...this.#changed.values()].map((page) => this.#rowOf(page))];
  }

  add(at: number, lines: readonly UsageLine[]): void {
    const page = this.#pageAt(at);
    for (const line of lines) page?.lines.add(page.span === 'hour' ? line : { ...line, pool: undefined });
  }

  /** From now on the project holds this. */
  hold(held: Held[]): void {
    this.countHeld(this.now);
    const since = Math.max(this.now, this.#holding?.since ?? 0);
    this.#holding = held.length > 0 ? { type: 'holding', ...this.owner, since, held } : undefined;
  }

  /** Moves the time before `until` from the holding to the periods. */
  countHeld(until: number): void {
    const holding = this.#holding;
    if (!holding || until <= holding.since) return;
    const firstHour = Math.min(...this.#hours().map(({ start }) => start));
    for (let at = Math.max(holding.since, this.#keptFrom.month); at < until; ) {
      const page = this.#pageAt(at);
      if (!page) break;
      // An hour that is overdue for its day has calls, which must get their share.
      const end = Math.min(until, at >= firstHour ? startOf('hour', at, 1) : Math.min(endOf(page), firstHour));
      for (const held of holding.held) this.#addHeld(page, held, end - at);
      at = end;
    }
    this.#holding = { ...holding, since: until };
  }

  /** Merges hours into days and days into months, and drops old months. With no stored hour, a holding is left alone. */
  age(): void {
    const ends = this.#hours().map(endOf);
    this.countHeld(Math.max(0, ...ends.filter((end) => end <= this.now)));
    const due = this.periods.filter(({ span, start }) => start < this.#keptFrom[span]);
    for (const { span, start } of due) {
      const id = this.#idOf(span, start);
      this.#stored.delete(id);
      this.#changed.delete(id);
      this.#dropped.push(id);
    }
    for (const row of due.sort((a, b) => a.start - b.start)) this.add(row.start, sharedOut(row));
  }

  commit(draft: Draft): void {
    for (const id of this.#dropped) draft.delete('usage', id);
    for (const [id, page] of this.#changed) draft.put('usage', id, this.#rowOf(page));
    const id = `${this.owner.uid}/holding`;
    if (this.#holding) draft.put('usage', id, this.#holding);
    else draft.delete('usage', id);
  }

  #hours(): StoredPeriod[] {
    return [...this.#stored.values()].filter(({ span }) => span === 'hour');
  }

  #idOf(span: Span, start: number): string {
    return `${this.owner.uid}/${span}/${start}`;
  }

  #rowOf({ span, start, lines, held }: Page): StoredPeriod {
    const pools = held.size > 0 ? [...held.values()] : undefined;
    return { type: 'period', ...this.owner, span, start, lines: lines.all, held: pools };
  }

  #pageAt(at: number): Page | undefined {
    const kept = this.#keptFrom;
    const isHourly = at >= kept.hour || this.#stored.has(this.#idOf('hour', startOf('hour', at)));
    if (!isHourly && at < kept.month) return undefined;
    const span = isHourly ? 'hour' : at >= kept.day ? 'day' : 'month';
    const start = startOf(span, at);
    const id = this.#idOf(span, start);
    const row = this.#stored.get(id);
    const page = this.#changed.get(id) ?? {
      span,
      start,
      lines: new UsageLines(row?.lines, this.room),
      held: new Map(row?.held?.map((each) => [each.pool, each])),
    };
    this.#changed.set(id, page);
    return page;
  }

  #addHeld(page: Page, held: Held, ms: number): void {
    if (page.span !== 'hour') {
      page.lines.add({ model: held.pool, gpuMs: addByType([], held.gpus, ms) });
      return;
    }
    const pool = page.held.has(held.pool) || page.held.size < MOST_POOLS ? held.pool : OTHER;
    const { replicas = 0, gpus = [] } = page.held.get(pool) ?? {};
    page.held.set(pool, { pool, replicas: replicas + held.replicas * ms, gpus: addByType(gpus, held.gpus, ms) });
  }
}
