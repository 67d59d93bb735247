import type { VNode } from 'preact';
import type { ClusterEvent, EventFilters, EventPage } from '../../resources/journal.js';
import { plain } from '../../resources/plain-text.js';
import { usePolled } from '../data/polled.js';
import { linkToWorkload } from '../data/route.js';
import { clockOf } from './format.js';
import { Badge, Card } from './pieces.js';
import { Empty, Loaded } from './states.js';
import { type Row, Table } from './table.js';

function rowOf(
  { time, type, kind, project, name, phase, message, user, knownAs }: ClusterEvent,
  withProject: boolean,
): Row {
  const subject = withProject && project ? `${project}/${name}` : name;
  const href = type === 'Deleted' ? undefined : linkToWorkload(kind, project, name);
  const state = type === 'Status' ? phase : type;
  return {
    Time: <time dateTime={time}>{clockOf(time)}</time>,
    What: (
      <>
        <span class="muted">{kind === 'Cluster' ? 'DC' : kind}</span> {href ? <a href={href}>{subject}</a> : subject}
      </>
    ),
    Event: (
      <>
        {state && <Badge state={state} />} {plain(message ?? '')}
      </>
    ),
    By: plain(knownAs ?? user ?? ''),
  };
}

/** Without `project`, of the whole cluster. */
export function Events({ project, kind, name }: { project: string | undefined } & EventFilters): VNode {
  const filters = kind && name ? `&kind=${kind}&name=${name}` : '';
  const reading = usePolled<EventPage>(
    `/api/v1/${project ? `projects/${project}/` : ''}events?limit=100${filters}`,
    1000,
  );
  return (
    <Card title="Recent events">
      <Loaded what="events" reading={reading}>
        {({ items }) =>
          items.length === 0 ? (
            <Empty>Nothing has happened lately.</Empty>
          ) : (
            <Table
              label="Recent events"
              items={items.toReversed()}
              keyOf={({ id }) => id}
              rowOf={(event) => rowOf(event, !project)}
              pageSize={8}
            />
          )
        }
      </Loaded>
    </Card>
  );
}
