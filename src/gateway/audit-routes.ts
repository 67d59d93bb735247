import { requireRecord } from '../control/records.js';
import { auditFiltersSchema, auditPageSchema, MOST_LISTED, USUALLY_LISTED } from '../resources/journal.js';
import { parseMoment } from '../resources/usage-report.js';
import type { Call, Operation, Reply } from './operation.js';
import { countSchema, flagSchema } from './request-input.js';

const querySchema = auditFiltersSchema.extend({
  limit: countSchema(1, MOST_LISTED).describe(`How many of the latest. Default: ${USUALLY_LISTED}.`),
  reads: flagSchema.describe("Also the plain reads that were made with the cluster's own token."),
});

async function search({ query, project, services: { view, journal } }: Call): Promise<Reply> {
  const { since, until, user, requestId, reads, limit = USUALLY_LISTED } = query(querySchema);
  const moment = (text: string | undefined): number | undefined =>
    text === undefined ? undefined : parseMoment(text, Date.now());
  // What came before belongs to an earlier project of that name.
  const foundedAt = project && requireRecord(view, 'projects', { name: project }).row.status.createdAt;
  const { items, missing } = await journal.audit({
    limit,
    since: Math.max(moment(since) ?? 0, moment(foundedAt) ?? 0),
    until: moment(until),
    project,
    user,
    requestId: requestId?.toLowerCase(),
    reads: reads === 'true',
  });
  const shown = project === undefined ? items : items.map((line) => ({ ...line, projects: [project] }));
  return { status: 200, body: { items: shown, missing } };
}

export function auditRoutes(): Operation[] {
  const answers = { 200: { description: 'From all gateways, oldest first', schema: auditPageSchema } };
  const common = { tag: 'Audit', method: 'get', query: querySchema, answers, handle: search } as const;
  return [
    {
      ...common,
      id: 'getProjectAudit',
      path: '/api/v1/projects/{project}/audit',
      summary: 'Who tried to change what in a project, refusals included',
      access: 'admin',
    },
    { ...common, id: 'getAudit', path: '/api/v1/audit', summary: 'The whole audit log', access: 'cluster-admin' },
  ];
}
