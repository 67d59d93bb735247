import { requireProject, roleIn } from '../control/grants.js';
import type { Position } from '../journal/event-log.js';
import { asEvent, type Happening } from '../journal/happenings.js';
import {
  type EventFilters,
  eventFiltersSchema,
  eventPageSchema,
  MOST_LISTED,
  USUALLY_LISTED,
} from '../resources/journal.js';
import { kinds } from '../resources/kinds.js';
import type { Call, Operation, Reply, Streamed } from './operation.js';
import { checkedHeader, countSchema, flagSchema, readQuerySchema } from './request-input.js';
import { KEEPALIVE_MS, keepaliveAt, resumePoint } from './watch.js';

const querySchema = eventFiltersSchema.extend({
  ...readQuerySchema.shape,
  limit: countSchema(1, MOST_LISTED).describe(`How many of the latest. Default: ${USUALLY_LISTED}.`),
  watch: flagSchema.describe('Stream each as a `put` from now on, or from Last-Event-ID.'),
});

const FOR_ADMINS = new Set<string>(
  Object.values(kinds).flatMap(({ name, access }) => (access.read === 'admin' ? name : [])),
);

/** It asks for the caller's role each time, since that may change under a watch. */
function selector({ services, identity, project }: Call, { kind, name }: EventFilters): (each: Happening) => boolean {
  const isAdmin = (): boolean => {
    const row = services.view.get('projects', project ?? '')?.row;
    return row ? roleIn(identity, row) === 'admin' : identity.admin;
  };
  const pool = kind === 'Model' ? services.view.get('models', `${project}/${name}`)?.row.internal.pool : undefined;
  // The replicas of a ComfyUI model run for its environment.
  const owner = `${kind}/${(pool && services.view.get('pools', pool)?.row.owner.name) ?? name}`;
  return (each) => {
    const isNamed = (kind ?? each.kind) === each.kind && (name ?? each.name) === each.name;
    return (isNamed || each.owner === owner) && (!FOR_ADMINS.has(each.kind) || isAdmin());
  };
}

async function follow(call: Call, selects: (each: Happening) => boolean): Promise<Streamed> {
  const { view, journal } = call.services;
  const all = Number.POSITIVE_INFINITY;
  const { revision, index = all } = await resumePoint(view, checkedHeader(call.incoming, 'Last-Event-ID'));

  async function* stream(signal: AbortSignal): AsyncGenerator<string> {
    const wasFresh = view.fresh;
    let position: Position = { revision, index };
    let quietSince = -all;
    while (!signal.aborted && view.fresh === wasFresh) {
      const events = journal.events.after(call.project, position).filter(selects).map(asEvent);
      position = { revision: view.revision, index: all };
      const text = events.map((each) => `event: put\nid: ${each.id}\ndata: ${JSON.stringify(each)}\n\n`).join('');
      if (text || performance.now() - quietSince >= KEEPALIVE_MS) {
        quietSince = performance.now();
        yield text || keepaliveAt(position.revision);
      }
      await view.reach(position.revision + 1, 500, signal);
    }
  }
  return { contentType: 'text/event-stream', open: async (signal) => stream(signal) };
}

function list(call: Call): Reply | Promise<Reply> {
  const { view, journal } = call.services;
  const { limit = USUALLY_LISTED, watch, ...filters } = call.query(querySchema);
  requireProject(view, call.project);
  const selects = selector(call, filters);
  if (watch === 'true') return follow(call, selects);
  const items = journal.events.of(call.project).filter(selects).slice(-limit).map(asEvent);
  return { status: 200, body: { items, revision: String(view.revision) } };
}

export function eventRoutes(): Operation[] {
  const answers = { 200: { description: 'Oldest first', schema: eventPageSchema, stream: 'text/event-stream' } };
  const headers = ['Last-Event-ID'] as const;
  const common = { tag: 'Event', method: 'get', query: querySchema, headers, answers, handle: list } as const;
  return [
    {
      ...common,
      id: 'listProjectEvents',
      path: '/api/v1/projects/{project}/events',
      summary: "List or watch what has happened to a project's records, and who did it",
      access: 'viewer',
    },
    {
      ...common,
      id: 'listEvents',
      path: '/api/v1/events',
      summary: 'List or watch what has happened in all projects, to hosts and to the leader',
      access: 'cluster-admin',
    },
  ];
}
