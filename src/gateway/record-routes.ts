// The routes that every kind has.

import { z } from 'zod';
import { withDraw } from '../control/areas.js';
import { noSuch, requireProject, roleIn } from '../control/grants.js';
import { withUsage } from '../control/quotas.js';
import { requireRecord } from '../control/records.js';
import type { Entry, State } from '../raft-view/state.js';
import { invalidField } from '../resources/errors.js';
import { collectionPath, type Kind, putSchema, recordSchema, revisionSchema } from '../resources/kind.js';
import type { Plural } from '../resources/kinds.js';
import { manifestSchemas } from '../resources/manifest.js';
import { DNS_LABEL, nameSchema } from '../resources/names.js';
import type { Tables } from '../resources/stored.js';
import type { Call, Operation, Reply } from './operation.js';
import { pageReply, RecordReplies } from './record-json.js';
import {
  checkedField,
  checkedHeader,
  countSchema,
  flagSchema,
  preconditionOf,
  readQuerySchema,
} from './request-input.js';
import { watch } from './watch.js';

const DEFAULT_PAGE = 1000;

const listQuerySchema = readQuerySchema.extend({
  limit: countSchema(1, 10_000).describe(`The most items in one page. Default: ${DEFAULT_PAGE}.`),
  after: z.string().optional().describe('The `next` of the page before.'),
  label: z
    .array(z.string().regex(/^[^=]+=/, 'must be KEY=VALUE'))
    .optional()
    .describe('KEY=VALUE. Given more than once, all must match.'),
  watch: flagSchema.describe('Stream `put` and `delete` events from now on, or from Last-Event-ID.'),
});

const forceQuerySchema = z.strictObject({
  force: flagSchema.describe(
    'A host: although it has microVMs, because the machine is gone for good. A microVM: with no grace time.',
  ),
});

function asRead(state: State, entry: Entry<Tables[Plural]>): Entry<Tables[Plural]> {
  if (entry.row.kind === 'PowerBudget') return { ...entry, row: withDraw(state, entry.row) };
  return entry.row.kind === 'Project' ? { ...entry, row: withUsage(state, entry.row) } : entry;
}

function list(call: Call, plural: Plural): Reply | Promise<Reply> {
  const { services, project, identity, incoming } = call;
  const { view } = services;
  const query = call.query(listQuerySchema);
  requireProject(view, project);
  const labels = (query.label ?? []).map(
    (pair) => [pair.slice(0, pair.indexOf('=')), pair.slice(pair.indexOf('=') + 1)] as const,
  );
  const selects = (row: Tables[Plural]): boolean =>
    row.project === project &&
    labels.every(([key, value]) => row.labels[key] === value) &&
    (row.kind !== 'Project' || roleIn(identity, row) !== undefined);
  if (query.watch === 'true') return watch(view, plural, selects, checkedHeader(incoming, 'Last-Event-ID'));

  const items = [];
  let next: string | undefined;
  for (const entry of view.ordered(plural, project === undefined ? '' : `${project}/`, query.after)) {
    if (!selects(entry.row)) continue;
    if (items.length === (query.limit ?? DEFAULT_PAGE)) {
      next = items.at(-1)?.row.name;
      break;
    }
    items.push(asRead(view, entry));
  }
  return pageReply(items, view.revision, next);
}

export function recordRoutes(kind: Kind<string, Plural>): Operation[] {
  const { name: title, plural, access, noun } = kind;
  const collection = collectionPath(kind, '{project}');
  const record = recordSchema(kind);
  const body = putSchema(kind);
  const replies = new RecordReplies();
  const namesImage = ['microvms', 'functions', 'tasks', 'models', 'flavors', 'hosts'].includes(plural);
  const aRecord = `${/^[aeio]/.test(noun) ? 'an' : 'a'} ${noun}`;
  const one = { tag: title, path: `${collection}/{name}`, nameIsProject: plural === 'projects' };
  return [
    {
      id: `list${title.replace(/(?<!e)y$/, 'ie')}s`,
      tag: title,
      method: 'get',
      path: collection,
      summary: `List or watch ${plural}`,
      // Anyone may list projects, and sees those that they have a role in.
      access: plural === 'projects' ? 'signed-in' : access.read,
      query: listQuerySchema,
      headers: ['Last-Event-ID'],
      answers: {
        200: {
          description: 'A page, in order of name; or events, whose data is a record',
          schema: z.object({ items: z.array(record), revision: revisionSchema, next: z.string().optional() }),
          stream: 'text/event-stream',
        },
      },
      handle: (call) => list(call, plural),
    },
    {
      ...one,
      id: `get${title}`,
      method: 'get',
      summary: `Read ${aRecord}`,
      access: access.read,
      query: readQuerySchema,
      answers: { 200: { description: 'The record', schema: record } },
      handle: (call) => {
        const { view } = call.services;
        return replies.of(asRead(view, requireRecord(view, plural, call)));
      },
    },
    {
      ...one,
      id: `put${title}`,
      method: 'put',
      summary: `Create or replace ${aRecord}`,
      access: access.write,
      body,
      headers: ['If-Match', 'If-None-Match'],
      answers: { 200: { description: 'Replaced', schema: record }, 201: { description: 'Created', schema: record } },
      handle: async (call) => {
        const { project, name } = call;
        checkedField('name', nameSchema, name);
        // An admin gets here with any project, and the lookups below take only a valid one.
        if (project !== undefined && !DNS_LABEL.test(project)) throw noSuch('project', project);
        const input = await call.body(body);
        for (const field of ['name', 'project'] as const) {
          if (input[field] !== undefined && input[field] !== call[field])
            throw invalidField(field, 'does not match the path');
        }
        const { spec, labels } = input;
        const pins = namesImage
          ? await call.services.pins.pin([manifestSchemas[plural].parse({ kind: title, project, name, spec })])
          : undefined;
        return call.write(
          { op: 'put', plural, project, name, spec, labels, ...preconditionOf(call.incoming) },
          { pins },
        );
      },
    },
    {
      ...one,
      id: `delete${title}`,
      method: 'delete',
      summary: `Delete ${aRecord}`,
      access: access.delete,
      headers: ['If-Match'],
      query: plural === 'hosts' || plural === 'microvms' ? forceQuerySchema : undefined,
      answers: {
        204: { description: 'Gone' },
        202: plural === 'microvms' ? { description: 'Listed as Stopping until its host has removed it' } : undefined,
      },
      handle: (call) => {
        const force = call.query(forceQuerySchema).force === 'true';
        return call.write({
          op: 'delete',
          plural,
          project: call.project,
          name: call.name,
          force,
          ...preconditionOf(call.incoming),
        });
      },
    },
  ];
}
