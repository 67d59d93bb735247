import { requireProject } from '../control/grants.js';
import { reportUsage } from '../control/usage-reports.js';
import { usageQuerySchema, usageReportSchema } from '../resources/usage-report.js';
import type { Call, Operation, Reply } from './operation.js';
import { readQuerySchema } from './request-input.js';

const querySchema = usageQuerySchema.extend(readQuerySchema.shape);

function report({ project, query, services: { view } }: Call): Reply {
  requireProject(view, project);
  return { status: 200, body: reportUsage(view, project, query(querySchema), Date.now()) };
}

export function usageRoutes(): Operation[] {
  const answers = { 200: { description: 'OK', schema: usageReportSchema } };
  const common = { tag: 'Usage', method: 'get', query: querySchema, answers, handle: report } as const;
  return [
    {
      ...common,
      id: 'getProjectUsage',
      path: '/api/v1/projects/{project}/usage',
      summary: "The requests, tokens and GPU time of a project's models",
      access: 'viewer',
    },
    {
      ...common,
      id: 'getUsage',
      path: '/api/v1/usage',
      summary: 'The requests, tokens and GPU time of all projects, deleted ones too',
      access: 'cluster-admin',
    },
  ];
}
