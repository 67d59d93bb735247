import { parseGroups, type UsageFilters, type UsageRow } from '../../resources/usage-report.js';
import { type Globals, openContext } from '../context.js';
import { print, printTable, type Row } from '../output.js';
import { tell } from '../terminal.js';

function timeOf(seconds: number): string {
  if (seconds < 60) return `${seconds.toFixed(1)}s`;
  return seconds < 3600 ? `${(seconds / 60).toFixed(1)}m` : `${(seconds / 3600).toFixed(1)}h`;
}

function rowOf(row: UsageRow, byKey: boolean): Row {
  const gpus = Object.entries(row.gpuSeconds).map(([type, seconds]) => `${timeOf(seconds)} ${type}`);
  return {
    PERIOD: row.period,
    PROJECT: row.deleted ? `${row.project} (deleted)` : row.project,
    KEY: row.key ?? (byKey ? '(idle)' : undefined),
    MODEL: row.model,
    TAGS: row.tags?.join(','),
    REQUESTS: row.requests,
    FAILED: row.failed || undefined,
    ABORTED: row.aborted || undefined,
    ESTIMATED: row.estimated || undefined,
    'PROMPT TOKENS': row.promptTokens,
    'COMPLETION TOKENS': row.completionTokens,
    IMAGES: row.images || undefined,
    'GPU TIME': gpus.join(', '),
  };
}

export async function usage(options: Globals & UsageFilters & { allProjects?: boolean }): Promise<void> {
  const { client, project } = await openContext(options);
  const by = parseGroups(options.by ?? (options.allProjects ? 'project,key,model' : 'key,model'));
  const asked = { ...options, by };
  const report = await client.usage({ ...asked, project: options.allProjects ? undefined : project });
  print(options.output, report, () => {
    const time = `from ${report.since} to ${report.until}`;
    const hint = options.model ? " --model takes a model's name, not an alias." : '';
    if (report.items.length === 0)
      return tell(`There is no usage ${time}. A call shows a few seconds after it ends.${hint}`);
    const rows = report.items.map((row) => rowOf(row, by.includes('key')));
    const first = Object.entries(rows[0] ?? {}).find(([, cell]) => cell !== undefined)?.[0] ?? '';
    printTable(rows.length > 1 ? [...rows, { ...rowOf(report.total, false), [first]: '(total)' }] : rows);
    tell(`Usage ${time}. A call shows a few seconds after it ends.`);
  });
}
