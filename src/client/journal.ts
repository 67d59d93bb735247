import type { AuditFilters, AuditPage, ClusterEvent, EventFilters, EventPage } from '../resources/journal.js';
import { segment } from './collection.js';
import type { CallOptions, Transport } from './transport.js';
import { watchEvents } from './watch.js';

interface JournalOptions extends CallOptions {
  /** Left out, the whole cluster, which needs a cluster admin. */
  project?: string | undefined;
  /** How many of the latest. Default: 100. */
  limit?: number | undefined;
}

export interface EventOptions extends JournalOptions, EventFilters {}

export interface AuditOptions extends JournalOptions, AuditFilters {
  /** Also the plain reads that were made with the cluster's own token. */
  reads?: boolean | undefined;
}

function pathOf(project: string | undefined, what: 'events' | 'audit'): string {
  return project === undefined ? `/api/v1/${what}` : `/api/v1/projects/${segment('project', project)}/${what}`;
}

export class Events {
  constructor(private readonly transport: Transport) {}

  /** The latest, oldest first. */
  async list({ project, kind, name, limit, signal }: EventOptions = {}): Promise<EventPage> {
    return this.transport.json({
      method: 'GET',
      path: pathOf(project, 'events'),
      query: { kind, name, limit },
      signal,
    });
  }

  /** Yields them from `after`, a list's revision or an event's id, or else from now, until `signal` aborts. */
  async *watch(options: Omit<EventOptions, 'limit'> & { after?: string } = {}): AsyncGenerator<ClusterEvent> {
    const { project, kind, name, after, signal } = options;
    const request = { path: pathOf(project, 'events'), query: { kind, name, watch: true }, signal };
    for await (const { record } of watchEvents<ClusterEvent>(this.transport, { method: 'GET', ...request }, after))
      yield record;
  }
}

export async function readAudit(transport: Transport, options: AuditOptions = {}): Promise<AuditPage> {
  const { project, since, until, user, requestId, reads, limit, signal } = options;
  const query = { since, until, user, requestId, reads, limit };
  return transport.json({ method: 'GET', path: pathOf(project, 'audit'), query, signal });
}
