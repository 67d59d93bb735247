import type { VNode } from 'preact';
import type { FunctionRecord } from '../../resources/function.js';
import { collectionPath } from '../../resources/kind.js';
import type { MicroVM } from '../../resources/microvm.js';
import type { Model } from '../../resources/model.js';
import { isFinished, type Task } from '../../resources/task.js';
import { useApi } from '../data/context.js';
import { linkTo, type WorkloadKind } from '../data/route.js';
import { ConfirmButton } from '../parts/dialog.js';
import { nounOf } from './wording.js';

export type WorkloadRecord = MicroVM | FunctionRecord | Task | Model;

const DELETED: Record<WorkloadRecord['kind'], string> = {
  MicroVM: 'It stops, and its scratch disk is erased. Its volumes stay.',
  Function: 'It takes no more calls, stored calls are dropped, and its replicas stop.',
  Task: 'It is stopped if it runs, and its results are erased.',
  Model: 'It takes no more calls, and its replicas stop once they have finished theirs.',
};

/** Each is the last step of a route, with what it does. */
function stepsFor(record: WorkloadRecord): [action: string, consequence: string][] {
  if (record.kind === 'Task') return isFinished(record) ? [] : [['Cancel', 'It is stopped, and not tried again.']];
  if (record.kind !== 'MicroVM' || record.status.phase === 'Stopping') return [];
  if (['Stopped', 'Succeeded', 'Failed'].includes(record.status.phase))
    return [['Start', 'It boots with its scratch disk, and counts against the quota again.']];
  return [
    ['Stop', 'Its command is ended, and its vCPU, RAM and GPUs are freed. Its scratch disk and ports stay.'],
    ['Restart', 'Its command is ended, and it boots again with its scratch disk.'],
  ];
}

export function Actions({
  kind,
  record,
  onDone,
}: {
  kind: WorkloadKind;
  record: WorkloadRecord;
  onDone(): void;
}): VNode {
  const api = useApi();
  const path = `${collectionPath(kind, record.project)}/${record.name}`;
  const subject = `${nounOf(kind)} ${record.name}`;
  const remove = async (): Promise<void> => {
    await api.json(path, { method: 'DELETE' });
    location.assign(linkTo('workloads', record.project, kind.plural));
  };
  return (
    <div class="buttons">
      {stepsFor(record).map(([action, consequence]) => (
        <ConfirmButton
          key={action}
          action={action}
          subject={subject}
          consequence={consequence}
          onConfirm={() => api.json(`${path}/${action.toLowerCase()}`, { method: 'POST' }).then(onDone)}
        />
      ))}
      <ConfirmButton action="Delete" subject={subject} consequence={DELETED[record.kind]} danger onConfirm={remove} />
    </div>
  );
}
