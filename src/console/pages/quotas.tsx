// Quota beside use.

import type { ComponentChildren, VNode } from 'preact';
import type { Capacity } from '../../resources/messages.js';
import type { Project, Quota, Usage } from '../../resources/project.js';
import { parseSize } from '../../resources/quantity.js';
import { usePolled } from '../data/polled.js';
import { linkTo } from '../data/route.js';
import { sizeText } from '../parts/format.js';
import { Card, Facts, Share } from '../parts/pieces.js';
import { Empty, Loaded } from '../parts/states.js';
import { Table } from '../parts/table.js';

type Amount = string | number | undefined;

function Use({ label, used = 0, limit }: { label: string; used: Amount; limit: Amount }): VNode {
  const number = (amount: string | number): number => (typeof amount === 'string' ? parseSize(amount) : amount);
  const text = (amount: string | number): string =>
    typeof amount === 'string' ? sizeText(number(amount)) : amount.toLocaleString('en');
  return (
    <span class="use">
      {text(used)} <span class="muted">{limit === undefined ? '(no limit)' : `of ${text(limit)}`}</span>
      {limit !== undefined && <Share label={label} used={number(used)} of={number(limit)} />}
    </span>
  );
}

function usesOf(quota: Quota, used: Partial<Usage>, gpuTypes: readonly string[]): Record<string, ComponentChildren> {
  const always: [string, Amount, Amount][] = [
    ['MicroVMs', used.microvms, quota.microvms],
    ['vCPU', used.vcpu, quota.vcpu],
    ['RAM', used.ram, quota.ram],
  ];
  const others: typeof always = [
    ...gpuTypes.map((type): (typeof always)[number] => [type, used.gpus?.[type], quota.gpus?.[type]]),
    ['Volumes', used.volumes, quota.volumes],
    ['Storage', used.volumes ? used.storage : undefined, quota.storage],
    ['Weights', used.weights === '0B' ? undefined : used.weights, quota.weights],
  ];
  const cell = ([label, amount, limit]: (typeof always)[number], index: number) => {
    const matters = index < always.length || amount || limit !== undefined;
    return [label, matters ? <Use label={label} used={amount} limit={limit} /> : undefined];
  };
  return Object.fromEntries([...always, ...others].map(cell));
}

function gpuTypesOf(projects: readonly Project[]): string[] {
  return [
    ...new Set(projects.flatMap(({ spec, status }) => Object.keys({ ...spec.quota?.gpus, ...status.used?.gpus }))),
  ].sort();
}

export function ProjectQuota({ project }: { project: string }): VNode {
  const reading = usePolled<Project>(`/api/v1/projects/${project}`, 2000);
  return (
    <Card title={`Project ${project}`} tools={<a href={linkTo('workloads', project)}>See its workloads</a>}>
      <Loaded what="the project" reading={reading}>
        {(record) => <Facts of={usesOf(record.spec.quota ?? {}, record.status.used ?? {}, gpuTypesOf([record]))} />}
      </Loaded>
    </Card>
  );
}

export function Quotas(): VNode {
  const reading = usePolled<{ items: Project[] }>('/api/v1/projects?limit=10000', 3000);
  return (
    <Card title="Quota and use">
      <Loaded what="projects" reading={reading}>
        {({ items }) => {
          const types = gpuTypesOf(items);
          const rowOf = ({ name, spec, status }: Project) => ({
            Project: <a href={linkTo('workloads', name)}>{name}</a>,
            ...usesOf(spec.quota ?? {}, status.used ?? {}, types),
          });
          if (items.length === 0) return <Empty>You have a role in no project.</Empty>;
          return <Table label="Quota and use" items={items} keyOf={({ name }) => name} rowOf={rowOf} pageSize={10} />;
        }}
      </Loaded>
    </Card>
  );
}

export function Room({ project }: { project: string }): VNode {
  const reading = usePolled<Capacity>(`/api/v1/projects/${project}/capacity`, 5000);
  const rowOf = ({ name, fits, onHosts, inQuota }: Capacity['flavors'][number]) => ({
    Flavor: name,
    'More that would start': fits.toLocaleString('en'),
    'Room on hosts': onHosts.toLocaleString('en'),
    'Room in the quota': inQuota?.toLocaleString('en') ?? 'no limit',
  });
  return (
    <Card title={`Room for ${project}`}>
      <Loaded what="flavors" reading={reading}>
        {({ flavors }) =>
          flavors.length === 0 ? (
            <Empty>There is no flavor yet. An admin adds one with "weft flavor set".</Empty>
          ) : (
            <Table label="Room by flavor" items={flavors} keyOf={({ name }) => name} rowOf={rowOf} pageSize={10} />
          )
        }
      </Loaded>
    </Card>
  );
}
