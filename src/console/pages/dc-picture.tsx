import type { VNode } from 'preact';
import { applianceName } from '../../resources/addressing.js';
import type { Cluster } from '../../resources/messages.js';
import { counted } from '../parts/format.js';
import { toneOf } from '../parts/pieces.js';

type Member = Cluster['members'][number];

const BOX = { width: 220, height: 112 };
const CENTRES = [
  { x: 290, y: 60 },
  { x: 114, y: 226 },
  { x: 466, y: 226 },
];

function stateOf({ healthy, lag }: Member): string {
  return healthy ? 'healthy' : lag === undefined ? 'unreachable' : 'no quorum';
}

function Dc({ member, cluster, zone }: { member: Member; cluster: Cluster; zone: string }): VNode {
  const { name, address, healthy, lag } = member;
  const state = stateOf(member);
  const role = name === cluster.leader ? 'leader' : healthy ? 'follower' : undefined;
  const inDns = cluster.srv?.some(({ target }) => target === applianceName(name, zone));
  const notes = [
    lag === undefined ? 'no word from it' : lag === 0 ? 'no lag' : `${counted(lag, 'revision')} behind`,
    inDns ? 'in DNS' : 'not in DNS',
  ];
  return (
    <g
      class={`dc ${toneOf(state)} ${role ?? ''}`}
      aria-label={`DC ${name}: ${[state, role ?? [], notes].flat().join(', ')}`}
    >
      <rect width={BOX.width} height={BOX.height} rx={12} />
      <text class="name" x={16} y={30}>
        DC {name.length > 10 ? `${name.slice(0, 9)}…` : name}
      </text>
      <text class="role" x={BOX.width - 16} y={29} text-anchor="end">
        {role === 'leader' ? '★ Raft leader' : role}
      </text>
      <circle cx={21} cy={50} r={5} />
      <text class="state" x={33} y={55}>
        {state}
      </text>
      <text x={16} y={77}>
        {notes.join(' · ')}
      </text>
      <text x={16} y={97}>
        {address}
        {name === cluster.answeredBy && ' · your gateway'}
      </text>
    </g>
  );
}

export function DcPicture({ cluster, zone, old }: { cluster: Cluster; zone: string; old: boolean }): VNode {
  const placed = cluster.members.map((member, index) => ({ member, x: 0, y: 0, ...CENTRES[index] }));
  const pairs = placed.flatMap((from, index) => placed.slice(index + 1).map((to) => [from, to] as const));
  return (
    <svg
      class={old ? 'dcs old' : 'dcs'}
      viewBox={`0 0 580 ${placed.length > 1 ? 286 : 120}`}
      aria-label="The data centres"
    >
      {pairs.map(([from, to]) => {
        const ends = [from.member, to.member];
        const link = !ends.every(({ healthy }) => healthy)
          ? 'broken'
          : ends.some(({ name }) => name === cluster.leader)
            ? 'led'
            : '';
        return (
          <line key={ends.map(({ name }) => name).join()} class={link} x1={from.x} y1={from.y} x2={to.x} y2={to.y} />
        );
      })}
      {placed.map(({ member, x, y }) => (
        <g key={member.name} transform={`translate(${x - BOX.width / 2} ${y - BOX.height / 2})`}>
          <Dc member={member} cluster={cluster} zone={zone} />
        </g>
      ))}
    </svg>
  );
}
