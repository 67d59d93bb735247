import { setImmediate as nextTurn } from 'node:timers/promises';
import { applyBatch, authorizeRecords, batchesOf } from '../control/apply.js';
import { type Pins, policiesOf } from '../control/commands.js';
import { capacityOf } from '../control/quotas.js';
import { requireRecord } from '../control/records.js';
import { Draft } from '../raft-view/draft.js';
import { invalidField, type Problem, WeftError } from '../resources/errors.js';
import { kinds, pluralOf } from '../resources/kinds.js';
import {
  type Applied,
  appliedSchema,
  applyRequestSchema,
  type Manifest,
  type Plan,
  planRequestSchema,
  planSchema,
} from '../resources/manifest.js';
import { capacitySchema, problemSchema } from '../resources/messages.js';
import { recordId } from '../resources/stored.js';
import type { Call, Operation, Reply } from './operation.js';
import { readQuerySchema } from './request-input.js';

/** A listed microVM of a function or a task. It is not the caller's to change, nor to make again once it is gone. */
function ownerOf(record: Manifest): string | undefined {
  return record.kind === 'MicroVM' ? record.status?.owner : undefined;
}

function leftAlone(records: readonly Manifest[]): Applied['results'] {
  return records.flatMap((record) => {
    const { kind, project, name } = record;
    const owner = ownerOf(record);
    return owner ? [{ kind, project, name, action: 'unchanged', reason: `it belongs to ${owner}` }] : [];
  });
}

function checkedBatches(records: readonly Manifest[], together: boolean): Manifest[][] {
  const seen = new Set<string>();
  const wanted = records.flatMap((given, index) => {
    if (ownerOf(given)) return [];
    const { status, revision, generation, ...record } = given;
    if (kinds[pluralOf(record.kind)].inProject && !record.project)
      throw invalidField(`records[${index}].project`, 'is required');
    const key = `${record.kind} ${recordId(record)}`;
    if (seen.has(key)) throw invalidField(`records[${index}]`, `${key} is given twice`);
    seen.add(key);
    return [record];
  });
  return batchesOf(wanted, together);
}

/** Nothing is looked up, with a project's secrets or without, for a caller who may not write the records. */
async function pinsFor({ services, identity }: Call, records: readonly Manifest[]): Promise<Pins | undefined> {
  const allowed = (): boolean => {
    try {
      authorizeRecords(services.view, identity, records);
      return true;
    } catch {
      return false;
    }
  };
  // If the view is only behind, the leader asks for another try.
  return allowed() ? services.pins.pin(records) : undefined;
}

/** Runs the leader's own code on a draft over this appliance's view, which is then thrown away. */
async function rehearse(
  { services, identity }: Call,
  batches: Manifest[][],
  together: boolean,
  pins: Pins | undefined,
  refuse?: Parameters<typeof applyBatch>[4],
) {
  await services.replica.catchUp();
  authorizeRecords(services.view, identity, batches.flat());
  const draft = new Draft(services.view);
  const results: Applied['results'] = [];
  for (const batch of batches) {
    results.push(
      ...applyBatch(draft, batch, together, policiesOf(services.config, services.pki.keyring)(identity, pins), refuse)
        .results,
    );
    await nextTurn();
  }
  return { draft, results };
}

async function apply(call: Call): Promise<Reply> {
  const { records, together = false, dryRun } = await call.body(applyRequestSchema, call.services.config.limits.apply);
  call.named = new Set(records.flatMap(({ kind, name, project }) => (kind === 'Project' ? name : (project ?? []))));
  const batches = checkedBatches(records, together);
  const pins = await pinsFor(call, batches.flat());
  if (dryRun || batches.length > 1) {
    const { results } = await rehearse(call, batches, together, pins);
    if (dryRun) return { status: 200, body: { results: [...results, ...leftAlone(records)] } };
  }
  const results: Applied['results'] = [];
  for (const [part, batch] of batches.entries()) {
    const withProgress = (problem: Problem): Problem =>
      part > 0
        ? { ...problem, detail: `${problem.detail} (${results.length} records were applied before this part)` }
        : problem;
    const outcome = await call
      .write({ op: 'apply', records: batch, together, parts: batches.length }, { part, pins })
      .catch((error) => {
        throw part > 0 && error instanceof WeftError ? new WeftError(withProgress(error.toProblem())) : error;
      });
    if (outcome.status !== 200)
      return { status: outcome.status, body: withProgress(problemSchema.parse(outcome.body)) };
    results.push(...appliedSchema.parse(outcome.body).results);
  }
  return { status: 200, body: { results: [...results, ...leftAlone(records)] } };
}

async function plan(call: Call): Promise<Reply> {
  const { records, together = false } = await call.body(planRequestSchema, call.services.config.limits.apply);
  const refused = new Map<string, string[]>();
  const batches = checkedBatches(records, together);
  const { draft } = await rehearse(call, batches, together, await pinsFor(call, batches.flat()), (vms, reasons) => {
    for (const vm of vms) refused.set(recordId(vm), reasons);
  });
  const body: Plan = { placed: [], unplaced: [] };
  for (const { project = '', name } of records.filter(({ kind }) => kind === 'MicroVM')) {
    const {
      host,
      gpus = [],
      reason = 'it is stopped',
      phase,
    } = draft.get('microvms', `${project}/${name}`)?.row.status ?? {};
    const reasons = refused.get(`${project}/${name}`);
    if (host && !reasons && phase !== 'Pending') body.placed.push({ project, name, host, gpus });
    else body.unplaced.push({ project, name, reasons: reasons ?? [reason] });
  }
  return { status: 200, body };
}

export function manifestRoutes(): Operation[] {
  // Each record needs the grant that a PUT of it would.
  const common = { tag: 'Manifest', method: 'post', access: 'signed-in' } as const;
  return [
    {
      ...common,
      id: 'apply',
      path: '/api/v1/apply',
      summary: 'Create or replace many records, in any order. All are checked before any is written',
      body: applyRequestSchema,
      answers: { 200: { description: 'What became of each record', schema: appliedSchema } },
      handle: apply,
    },
    {
      ...common,
      id: 'plan',
      path: '/api/v1/plan',
      summary: 'Where the microVMs among these records would go now. Nothing is changed',
      keepsNoAnswer: true,
      body: planRequestSchema,
      answers: { 200: { description: 'Each microVM is in one of the lists', schema: planSchema } },
      handle: plan,
    },
    {
      id: 'getCapacity',
      tag: 'Project',
      method: 'get',
      path: '/api/v1/projects/{project}/capacity',
      summary: "A project's quota and use, and how many more of each flavor would fit",
      access: 'viewer',
      query: readQuerySchema,
      answers: { 200: { description: 'Each flavor is counted on its own', schema: capacitySchema } },
      handle: ({ project: name = '', services: { view } }) => ({
        status: 200,
        body: capacityOf(view, requireRecord(view, 'projects', { name }).row),
      }),
    },
  ];
}
