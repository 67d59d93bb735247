import type { UsageFilters, UsageGroup, UsageReport } from '../resources/usage-report.js';
import { segment } from './collection.js';
import type { CallOptions, Transport } from './transport.js';

export interface UsageOptions extends CallOptions, Omit<UsageFilters, 'by'> {
  /** Without one, of all projects, deleted ones too. That is for a cluster admin. */
  project?: string | undefined;
  /** Default: project, key and model. */
  by?: readonly UsageGroup[] | undefined;
}

export async function readUsage(
  transport: Transport,
  { project, since, until, by, key, model, tag, signal }: UsageOptions = {},
): Promise<UsageReport> {
  return transport.json({
    method: 'GET',
    path: project === undefined ? '/api/v1/usage' : `/api/v1/projects/${segment('project', project)}/usage`,
    query: { since, until, by: by?.join(','), key, model, tag },
    signal,
  });
}
