import type { VNode } from 'preact';
import { useMemo, useState } from 'preact/hooks';
import type { Kind, RecordOf } from '../../resources/kind.js';
import { may, useCaller } from '../data/context.js';
import { useLiveList } from '../data/live-list.js';
import { linkTo, type WorkloadKind, workloadKinds } from '../data/route.js';
import { Events } from '../parts/events.js';
import { Badge, PageHead, Search } from '../parts/pieces.js';
import { Empty, Loaded } from '../parts/states.js';
import { cellsOf, type Row, Table } from '../parts/table.js';
import { CreateWorkload } from '../workload/create.js';
import { labelsOf, nounOf } from '../workload/wording.js';

type Item = RecordOf<WorkloadKind>;

function columnsOf(kind: Kind, { spec, status }: Item): Record<string, string | number | undefined> {
  return kind.columns(spec, status);
}

export function Workloads({ kind, project }: { kind: WorkloadKind; project: string }): VNode {
  const caller = useCaller();
  const reading = useLiveList(kind, project);
  const [filter, setFilter] = useState('');
  const [creating, setCreating] = useState(false);
  const noun = nounOf(kind);
  const mayCreate = may(caller, kind.access.write, project);
  const shown = useMemo(() => {
    const wanted = filter.toLowerCase().split(' ').filter(Boolean);
    const matches = (item: Item): boolean => {
      const text = [item.name, ...labelsOf(item), ...Object.values(columnsOf(kind, item))].join(' ').toLowerCase();
      return wanted.every((word) => text.includes(word));
    };
    return wanted.length === 0 ? (reading.data ?? []) : (reading.data ?? []).filter(matches);
  }, [kind, reading.data, filter]);
  const rowOf = (item: Item): Row => ({
    Name: <a href={linkTo('workloads', project, kind.plural, item.name)}>{item.name}</a>,
    ...cellsOf(columnsOf(kind, item)),
    Phase: <Badge state={item.status.phase} />,
    Labels: labelsOf(item).join(', '),
  });
  return (
    <>
      <PageHead title="Workloads">
        {mayCreate && (
          <button type="button" class="primary" onClick={() => setCreating(true)}>
            New {noun}
          </button>
        )}
      </PageHead>
      <div class="card">
        <div class="card-head">
          <nav class="tabs" aria-label="Kinds of workload">
            {workloadKinds.map((each) => (
              <a
                key={each.name}
                href={linkTo('workloads', project, each.plural)}
                aria-current={each === kind ? 'page' : undefined}
              >
                {each.name}s
              </a>
            ))}
          </nav>
          <Search label="Name, phase, label or host" value={filter} onInput={setFilter} />
        </div>
        <Loaded what={`${noun}s`} reading={reading}>
          {(items) =>
            shown.length > 0 ? (
              <Table key={filter} label={`${kind.name}s`} items={shown} keyOf={({ name }) => name} rowOf={rowOf} />
            ) : (
              <Empty>
                {items.length > 0
                  ? `No ${noun} matches.`
                  : `${project} has no ${noun}s.${mayCreate ? ` "New ${noun}" makes one.` : ''}`}
              </Empty>
            )
          }
        </Loaded>
      </div>
      <Events project={project} />
      {creating && <CreateWorkload kind={kind} project={project} onClose={() => setCreating(false)} />}
    </>
  );
}
