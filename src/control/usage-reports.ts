import type { State } from '../raft-view/state.js';
import { invalidField } from '../resources/errors.js';
import { type Span, type StoredPeriod, spans, type UsageLine } from '../resources/stored-usage.js';
import { addCounts } from '../resources/usage-lines.js';
import {
  defaultSince,
  parseGroups,
  parseMoment,
  type UsageFilters,
  type UsageGroup,
  type UsageReport,
  type UsageRow,
  type UsageTotals,
} from '../resources/usage-report.js';
import { projectsWithUsage } from './usage.js';
import { endOf, sharedOut, startOf, UsageLedger } from './usage-ledger.js';

const MOST_ROWS = 20_000;

type Names = Omit<UsageRow, keyof UsageTotals>;

/** A period that is longer than the one asked for cannot be taken apart, and keeps its own name. */
function nameOf({ span, start }: StoredPeriod, wanted: Span): string {
  const time = new Date(start).toISOString();
  if (span === 'month' || wanted === 'month') return time.slice(0, 7);
  return span === 'day' || wanted === 'day' ? time.slice(0, 10) : `${time.slice(0, 16)}Z`;
}

function matches(line: UsageLine, project: string, { key, model, tag }: UsageFilters): boolean {
  return (
    (key === undefined || line.key === key || line.key === `api-key/${project}/${key}`) &&
    (model === undefined || line.model === model) &&
    (tag === undefined || line.tags?.includes(tag) === true)
  );
}

function totalsOf(sum: UsageLine): UsageTotals {
  const { requests = 0, failed = 0, aborted = 0, estimated = 0, promptTokens = 0, completionTokens = 0 } = sum;
  const { images = 0, callMs = 0, gpuMs = [] } = sum;
  const gpuSeconds = Object.fromEntries(gpuMs.map(([type, ms]) => [type, ms / 1000]));
  const callSeconds = callMs / 1000;
  return { requests, failed, aborted, estimated, promptTokens, completionTokens, images, callSeconds, gpuSeconds };
}

function namesOf(line: UsageLine, period: StoredPeriod, deleted: boolean, by: readonly UsageGroup[]): Names {
  const span = spans.find((each) => by.includes(each));
  return {
    period: span && nameOf(period, span),
    project: by.includes('project') ? period.project : undefined,
    deleted: (by.includes('project') && deleted) || undefined,
    key: by.includes('key') ? line.key : undefined,
    model: by.includes('model') ? line.model : undefined,
    tags: by.includes('tags') ? [...(line.tags ?? [])] : undefined,
  };
}

/** Of the project that has the name `only` now, or else of all, deleted ones too. */
export function reportUsage(state: State, only: string | undefined, filters: UsageFilters, now: number): UsageReport {
  const from = parseMoment(filters.since ?? defaultSince(filters, now), now);
  const to = parseMoment(filters.until ?? '0s', now);
  if (from >= to) throw invalidField('since', `must be before ${filters.until ? 'until' : 'now'}`);
  const by = parseGroups(filters.by ?? 'project,key,model');
  let [since, until] = [startOf('hour', from), startOf('hour', to - 1, 1)];
  const total: UsageLine = { model: '' };
  const groups = new Map<string, { names: Names; sum: UsageLine }>();
  for (const [uid, project] of projectsWithUsage(state)) {
    const deleted = state.get('projects', project)?.row.internal.uid !== uid;
    if (only !== undefined && (project !== only || deleted)) continue;
    const ledger = new UsageLedger(state, { project, uid }, now);
    ledger.countHeld(now);
    for (const period of ledger.periods.filter((each) => each.start < to && endOf(each) > from)) {
      since = Math.min(since, period.start);
      until = Math.max(until, endOf(period));
      for (const line of sharedOut(period).filter((each) => matches(each, project, filters))) {
        const names = namesOf(line, period, deleted, by);
        const id = Object.values(names).join('\n');
        const group = groups.get(id) ?? { names, sum: { model: '' } };
        if (groups.set(id, group).size > MOST_ROWS)
          throw invalidField('by', `gives more than ${MOST_ROWS} rows: group by less, filter, or ask for less time`);
        addCounts(group.sum, line);
        addCounts(total, line);
      }
    }
  }
  return {
    since: new Date(since).toISOString(),
    until: new Date(Math.max(since, Math.min(until, now))).toISOString(),
    items: [...groups]
      .sort(([a], [b]) => (a < b ? -1 : 1))
      .map(([, { names, sum }]) => ({ ...names, ...totalsOf(sum) })),
    total: totalsOf(total),
  };
}
