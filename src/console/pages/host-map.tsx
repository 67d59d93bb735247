// AZs, racks and hosts, with a square for each GPU and a strip for each MIG slice.

import type { VNode } from 'preact';
import { useMemo, useState } from 'preact/hooks';
import type { GpuSeat, HostOccupancy } from '../../resources/occupancy.js';
import { linkTo } from '../data/route.js';
import { counted, sizeText } from '../parts/format.js';
import { Facts, Share, toneOf } from '../parts/pieces.js';

/** As many as pictures.css has. The projects with the most GPUs get one each, and the rest share a grey. */
const COLOURS = 8;
const ARROWS: Record<string, (at: DOMRect, other: DOMRect) => number> = {
  ArrowRight: (at, other) => other.x - at.x,
  ArrowLeft: (at, other) => at.x - other.x,
  ArrowDown: (at, other) => other.y - at.y,
  ArrowUp: (at, other) => at.y - other.y,
};

function grouped<Item>(items: readonly Item[], keyOf: (item: Item) => string): [string, Item[]][] {
  const groups = new Map<string, Item[]>();
  for (const item of items) groups.get(keyOf(item))?.push(item) ?? groups.set(keyOf(item), [item]);
  return [...groups].sort(([a], [b]) => a.localeCompare(b, 'en', { numeric: true }));
}

export function conditionOf({ phase, draining, cordoned, hold }: HostOccupancy): string {
  return phase !== 'Ready' ? phase : draining ? 'draining' : cordoned ? 'cordoned' : hold ? 'on hold' : phase;
}

export function Totals({ hosts }: { hosts: readonly HostOccupancy[] }): VNode {
  const sum = (of: (host: HostOccupancy) => number): number => hosts.reduce((total, host) => total + of(host), 0);
  const share = (label: string, used: number, of: number, text = (amount: number) => amount.toLocaleString('en')) => (
    <span class="use">
      {text(used)} <span class="muted">of {text(of)}</span>
      <Share label={label} used={used} of={of} />
    </span>
  );
  const gpus = grouped(
    hosts.flatMap((host) => host.gpus),
    ({ type }) => type,
  ).map(([type, seats]) => [`${type} held`, share(type, seats.filter(({ holder }) => holder).length, seats.length)]);
  return (
    <Facts
      of={{
        'Hosts ready': `${sum(({ phase }) => Number(phase === 'Ready')).toLocaleString('en')} of ${hosts.length.toLocaleString('en')}`,
        MicroVMs: sum(({ microvms }) => microvms).toLocaleString('en'),
        vCPU: share(
          'vCPU',
          sum(({ used }) => used.vcpu),
          sum(({ capacity }) => capacity.vcpu),
        ),
        RAM: share(
          'RAM',
          sum(({ used }) => used.ramBytes),
          sum(({ capacity }) => capacity.ramBytes),
          sizeText,
        ),
        ...Object.fromEntries(gpus),
      }}
    />
  );
}

function describeSeat({ type, address, state, problem, holder }: GpuSeat): string {
  const what = holder
    ? `held by ${holder.project}/${holder.name}`
    : state === 'free'
      ? 'free'
      : `out of service: ${problem}`;
  return `${type} ${address}: ${what}`;
}

function Tile({ host, colours, isStop }: { host: HostOccupancy; colours: readonly string[]; isStop: boolean }): VNode {
  const { name, gpus, used, capacity, microvms } = host;
  const condition = conditionOf(host);
  const held =
    gpus.length > 0 ? `, ${gpus.filter(({ holder }) => holder).length} of ${counted(gpus.length, 'GPU')} held` : '';
  const label = `${name}: ${condition}, ${counted(microvms, 'microVM')}, ${used.vcpu} of ${capacity.vcpu} vCPU${held}`;
  const seat = (each: GpuSeat): VNode => (
    <i
      key={each.address}
      class={`seat ${each.state} colour-${colours.indexOf(each.holder?.project ?? '')}`}
      title={describeSeat(each)}
    />
  );
  const fullest = Math.max(used.vcpu / (capacity.vcpu || 1), used.ramBytes / (capacity.ramBytes || 1));
  return (
    <a
      class={`host ${toneOf(condition)}`}
      href={linkTo('capacity', name)}
      data-host={name}
      tabIndex={isStop ? 0 : -1}
      title={label}
      aria-label={label}
    >
      <span class="host-name">{name}</span>
      {condition !== 'Ready' && <span class="host-state">{condition}</span>}
      <span class="bar" style={{ '--share': `${Math.min(100, 100 * fullest)}%` }} />
      <span class="seats">
        {grouped(gpus, ({ card, address }) => card ?? address).map(([card, seats]) =>
          seats[0]?.card ? (
            <span key={card} class="sliced">
              {seats.map(seat)}
            </span>
          ) : (
            seats.map(seat)
          ),
        )}
      </span>
    </a>
  );
}

/** The map is one stop for Tab. An arrow key goes to the nearest host in its direction. */
function moveFocus(event: KeyboardEvent, map: HTMLElement): void {
  const [ahead, here] = [ARROWS[event.key], document.activeElement?.getBoundingClientRect()];
  if (!ahead || !here) return;
  event.preventDefault();
  const costOf = (other: DOMRect): number => {
    const [along, distance] = [ahead(here, other), Math.abs(other.x - here.x) + Math.abs(other.y - here.y)];
    return along > 1 ? along + 4 * (distance - along) : Number.POSITIVE_INFINITY;
  };
  const [nearest] = [...map.querySelectorAll<HTMLElement>('.host')]
    .map((tile) => ({ tile, cost: costOf(tile.getBoundingClientRect()) }))
    .filter(({ cost }) => Number.isFinite(cost))
    .sort((a, b) => a.cost - b.cost);
  nearest?.tile.focus();
}

/** `hosts` are those to draw. Colours go by `all`, so that a filter changes none. */
export function HostMap({ hosts, all }: { hosts: readonly HostOccupancy[]; all: readonly HostOccupancy[] }): VNode {
  const [focused, setFocused] = useState<string>();
  const holders = useMemo(
    () =>
      grouped(
        all.flatMap(({ gpus }) => gpus.flatMap(({ holder }) => holder?.project ?? [])),
        (project) => project,
      ),
    [all],
  );
  const coloured = holders
    .toSorted(([, a], [, b]) => b.length - a.length)
    .slice(0, COLOURS)
    .map(([project]) => project)
    .sort();
  const azs = useMemo(
    () =>
      grouped(hosts, ({ az }) => az).map(([az, own]) => ({
        az,
        count: own.length,
        racks: grouped(own, ({ rack = '' }) => rack),
      })),
    [hosts],
  );
  const stop = hosts.some(({ name }) => name === focused) ? focused : azs[0]?.racks[0]?.[1][0]?.name;
  const hasGpus = all.some(({ gpus }) => gpus.length > 0);
  return (
    <>
      <ul class="legend" aria-label="Legend">
        <li>
          <span class="bar" /> vCPU or RAM in use, whichever is more
        </li>
        {hasGpus && (
          <li>
            <i class="seat free" /> free GPU
          </li>
        )}
        {hasGpus && (
          <li>
            <span class="sliced">
              <i class="seat free" />
              <i class="seat free" />
              <i class="seat free" />
            </span>{' '}
            MIG slices
          </li>
        )}
        {hasGpus && (
          <li>
            <i class="seat out-of-service" /> out of service
          </li>
        )}
        {coloured.map((project, index) => (
          <li key={project}>
            <i class={`seat held colour-${index}`} /> {project}
          </li>
        ))}
        {holders.length > COLOURS && (
          <li>
            <i class="seat held" /> other projects
          </li>
        )}
      </ul>
      <nav
        class="map"
        aria-label="Hosts. The arrow keys move between them"
        onKeyDown={(event) => moveFocus(event, event.currentTarget)}
        onFocusIn={({ target }) => setFocused(target instanceof HTMLElement ? target.dataset.host : undefined)}
      >
        {azs.map(({ az, count, racks }) => (
          <div key={az} class="az">
            <h3>
              AZ {az} <span class="muted">{counted(count, 'host')}</span>
            </h3>
            {racks.map(([rack, own]) => (
              <Rack
                key={rack}
                rack={rack}
                hosts={own}
                colours={coloured}
                stop={own.some(({ name }) => name === stop) ? stop : undefined}
              />
            ))}
          </div>
        ))}
      </nav>
    </>
  );
}

/** It is drawn again only if it has changed. */
function Rack(props: { rack: string; hosts: HostOccupancy[]; colours: string[]; stop: string | undefined }): VNode {
  const { rack, hosts, colours, stop } = props;
  return useMemo(
    () => (
      <div class="rack">
        <h4>{rack ? `Rack ${rack}` : 'No rack'}</h4>
        <div class="hosts">
          {hosts.map((host) => (
            <Tile key={host.name} host={host} colours={colours} isStop={host.name === stop} />
          ))}
        </div>
      </div>
    ),
    [JSON.stringify(props)],
  );
}
