import type { VNode } from 'preact';
import { useMemo, useState } from 'preact/hooks';
import type { HostOccupancy, Occupancy } from '../../resources/occupancy.js';
import { useCaller } from '../data/context.js';
import { usePolled } from '../data/polled.js';
import { linkTo } from '../data/route.js';
import { Card, PageHead, Search } from '../parts/pieces.js';
import { Empty, Loaded } from '../parts/states.js';
import { HostDetails } from './host-details.js';
import { conditionOf, HostMap, Totals } from './host-map.js';
import { Quotas, Room } from './quotas.js';

function wordsOf(host: HostOccupancy): string {
  const seats = host.gpus.flatMap(({ type, state, holder }) => [type, state, holder?.name, holder?.owner]);
  return [host.name, host.rack, conditionOf(host), ...host.projects, ...seats].join(' ').toLowerCase();
}

function Hosts({ chosen }: { chosen: string | undefined }): VNode {
  const reading = usePolled<Occupancy>('/api/v1/occupancy', 3000);
  const [filter, setFilter] = useState('');
  const all = reading.data?.items;
  const shown = useMemo(() => {
    const wanted = filter.toLowerCase().split(' ').filter(Boolean);
    return (all ?? []).filter((host) => wanted.every((word) => wordsOf(host).includes(word)));
  }, [all, filter]);
  const host = all?.find(({ name }) => name === chosen);
  // The dialog also closes when a link in it leads to another page.
  const close = (): void =>
    location.hash === linkTo('capacity', chosen) ? location.replace(linkTo('capacity')) : undefined;
  return (
    <Card title="Hosts" tools={<Search label="Host, rack, project, GPU or state" value={filter} onInput={setFilter} />}>
      <Loaded what="hosts" reading={reading}>
        {({ items }) =>
          items.length === 0 ? (
            <Empty>No host has joined. "weft host set" and "weft host token" add one.</Empty>
          ) : (
            <>
              <Totals hosts={shown} />
              {shown.length === 0 ? <Empty>No host matches.</Empty> : <HostMap hosts={shown} all={items} />}
            </>
          )
        }
      </Loaded>
      {host && <HostDetails key={host.name} host={host} onClose={close} />}
    </Card>
  );
}

export function Capacity({ project, host }: { project: string | undefined; host: string | undefined }): VNode {
  const { admin } = useCaller();
  return (
    <>
      <PageHead title="Capacity" />
      {admin && <Hosts chosen={host} />}
      <Quotas />
      {project && <Room project={project} />}
      {!admin && <p class="muted">The map of hosts is for cluster admins.</p>}
    </>
  );
}
