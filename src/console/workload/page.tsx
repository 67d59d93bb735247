// One microVM, function, task or model.

import type { ComponentChildren, VNode } from 'preact';
import { stringify } from 'yaml';
import { collectionPath, type Kind } from '../../resources/kind.js';
import { plain } from '../../resources/plain-text.js';
import { may, useCaller } from '../data/context.js';
import { usePolled } from '../data/polled.js';
import { linkTo, linkToWorkload, type WorkloadKind } from '../data/route.js';
import { Events } from '../parts/events.js';
import { asSentence, clockOf } from '../parts/format.js';
import { Badge, Facts, Output, PageHead, toneOf } from '../parts/pieces.js';
import { Loaded } from '../parts/states.js';
import { cellsOf } from '../parts/table.js';
import { Actions, type WorkloadRecord } from './actions.js';
import { Charts } from './charts.js';
import { Chat } from './chat.js';
import { Logs } from './logs.js';
import { TryFunction } from './try-function.js';
import { labelsOf } from './wording.js';

function factsOf(kind: Kind, record: WorkloadRecord): Record<string, ComponentChildren> {
  const { REASON: _, ...columns } = kind.columns(record.spec, record.status);
  const vm = record.kind === 'MicroVM' ? record.status : undefined;
  const [ownerKind = '', ownerName] = vm?.owner?.split('/') ?? [];
  return {
    ...cellsOf(columns),
    Phase: <Badge state={record.status.phase} />,
    GPUs: vm?.gpus?.join(', '),
    'Runs for': vm?.owner && <a href={linkToWorkload(ownerKind, record.project, ownerName)}>{vm.owner}</a>,
    'Exit code': 'exitCode' in record.status ? record.status.exitCode : undefined,
    Labels: plain(labelsOf(record).join(', ')),
    Created: clockOf(record.status.createdAt),
  };
}

function runOf(record: WorkloadRecord): string {
  if (record.kind === 'MicroVM') return `${record.status.instance} ${record.status.restarts} ${record.status.phase}`;
  return record.kind === 'Task' ? `${record.status.attempt} ${record.status.phase}` : '';
}

function isRemote(record: WorkloadRecord): boolean {
  return record.kind === 'Model' && !record.spec.profiles;
}

function Details({ kind, record, path }: { kind: WorkloadKind; record: WorkloadRecord; path: string }): VNode {
  const mayCall = may(useCaller(), 'member', record.project);
  const { phase, reason } = record.status;
  return (
    <>
      <div class="card">
        <Facts of={factsOf(kind, record)} />
        {reason && <p class={`reason ${toneOf(phase)}`}>{asSentence(plain(reason))}</p>}
        <details>
          <summary>The whole record</summary>
          <Output label="Record">{plain(stringify(record))}</Output>
        </details>
      </div>
      {mayCall && record.kind === 'Function' && <TryFunction record={record} />}
      {mayCall && record.kind === 'Model' && <Chat record={record} />}
      {(record.kind === 'Function' || record.kind === 'Model') && (
        <Charts path={path} hosted={!isRemote(record)} tokens={record.kind === 'Model'} />
      )}
      {!isRemote(record) && <Logs path={path} run={runOf(record)} />}
    </>
  );
}

export function Workload({ kind, project, name }: { kind: WorkloadKind; project: string; name: string }): VNode {
  const caller = useCaller();
  const path = `${collectionPath(kind, project)}/${name}`;
  const reading = usePolled<WorkloadRecord>(path, 500);
  const { data: record } = reading;
  const isOwned = record?.kind === 'MicroVM' && record.status.owner !== undefined;
  return (
    <>
      <a class="up" href={linkTo('workloads', project, kind.plural)}>
        ← {kind.name}s of {project}
      </a>
      <PageHead title={name}>
        {record && !isOwned && may(caller, isRemote(record) ? 'cluster-admin' : kind.access.write, project) && (
          <Actions kind={kind} record={record} onDone={reading.refresh} />
        )}
      </PageHead>
      <Loaded what={name} reading={reading}>
        {(loaded) => <Details kind={kind} record={loaded} path={path} />}
      </Loaded>
      <Events project={project} kind={kind.name} name={name} />
    </>
  );
}
