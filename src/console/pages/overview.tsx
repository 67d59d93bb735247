import type { VNode } from 'preact';
import { serviceName } from '../../resources/addressing.js';
import type { Cluster } from '../../resources/messages.js';
import type { Occupancy } from '../../resources/occupancy.js';
import { useCaller } from '../data/context.js';
import { type Polled, usePolled } from '../data/polled.js';
import { linkTo } from '../data/route.js';
import { Events } from '../parts/events.js';
import { Badge, Card, Output, PageHead } from '../parts/pieces.js';
import { Loaded } from '../parts/states.js';
import { DcPicture } from './dc-picture.js';
import { Totals } from './host-map.js';
import { ProjectQuota } from './quotas.js';

function summaryOf({ members, leader }: Cluster): string {
  const healthy = members.filter((member) => member.healthy).length;
  return `${healthy} of ${members.length} healthy. ${leader ? `DC ${leader} leads.` : 'There is no leader, so changes are refused.'}`;
}

function Fleet(): VNode {
  const occupancy = usePolled<Occupancy>('/api/v1/occupancy', 3000);
  return (
    <Card title="Hosts" tools={<a href={linkTo('capacity')}>See the map</a>}>
      <Loaded what="hosts" reading={occupancy}>
        {({ items }) => <Totals hosts={items} />}
      </Loaded>
    </Card>
  );
}

export function Overview({
  cluster,
  zone,
  project,
}: {
  cluster: Polled<Cluster>;
  zone: string;
  project: string | undefined;
}): VNode {
  const { admin } = useCaller();
  const isStale = cluster.error !== undefined || cluster.staleSeconds !== undefined;
  return (
    <>
      <PageHead title="Overview" />
      <Loaded what="the cluster" reading={cluster.data ? { data: cluster.data } : cluster}>
        {(data) => (
          <div class="columns">
            <Card
              title="Data centres"
              tools={isStale ? <Badge state="stale" /> : <span role="status">{summaryOf(data)}</span>}
            >
              <DcPicture cluster={data} zone={zone} old={cluster.error !== undefined} />
            </Card>
            <div class="stack">
              <Card title="SRV answer" tools={<span>from DC {data.answeredBy}</span>}>
                <Output label="SRV records">
                  {[
                    `${serviceName(zone)}.`,
                    ...(data.srv ?? []).map(
                      ({ priority, weight, port, target }) => `  SRV ${priority} ${weight} ${port} ${target}.`,
                    ),
                  ].join('\n')}
                </Output>
              </Card>
              {admin ? <Fleet /> : project && <ProjectQuota project={project} />}
            </div>
          </div>
        )}
      </Loaded>
      {(admin || project) && <Events project={admin ? undefined : project} />}
    </>
  );
}
