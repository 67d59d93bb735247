import type { VNode } from 'preact';
import { useState } from 'preact/hooks';
import { WeftError } from '../../resources/errors.js';
import { roles } from '../../resources/kind.js';
import type { Project } from '../../resources/project.js';
import type { Api } from '../data/api.js';
import { useApi } from '../data/context.js';
import { usePolled } from '../data/polled.js';
import { ConfirmButton } from '../parts/dialog.js';
import { FormDialog } from '../parts/form.js';
import type { Field, Values } from '../parts/form-values.js';
import { Card } from '../parts/pieces.js';
import { Empty, Loaded } from '../parts/states.js';
import { type Row, Table } from '../parts/table.js';

type Member = NonNullable<Project['spec']['members']>[number];

const FIELDS: Field[] = [
  { path: 'sort', label: 'A user or a group', options: ['user', 'group'] },
  { path: 'who', label: 'Name', hint: "A user's name, subject or verified email; or a group's name", required: true },
  { path: 'role', label: 'Role', options: roles },
];

/** It changes the list as it is now, and never overwrites another's change. */
async function editMembers(api: Api, path: string, edit: (members: Member[]) => unknown[]): Promise<void> {
  const response = await api.send(path);
  const { spec, labels }: Project = await response.json();
  const body = { spec: { ...spec, members: edit(spec.members ?? []) }, labels };
  await api.json(path, { method: 'PUT', body, headers: { 'if-match': response.headers.get('etag') ?? '' } });
}

/** The server names the member by its place in the list. */
function atName(error: unknown): never {
  if (!(error instanceof WeftError)) throw error;
  const errors = error.errors.map(({ field, message }) => ({
    field: field.startsWith('spec.members[') ? 'who' : field,
    message,
  }));
  throw new WeftError({ ...error.toProblem(), errors });
}

export function Members({ project, mayChange }: { project: string; mayChange: boolean }): VNode {
  const api = useApi();
  const path = `/api/v1/projects/${project}`;
  const reading = usePolled<Project>(path, 1000);
  const [adding, setAdding] = useState(false);
  const add = ({ sort, who, role }: Values): Promise<void> => {
    const field = sort === 'group' ? 'group' : 'user';
    const edit = (members: Member[]): unknown[] => [
      ...members.filter((each) => each[field] !== who),
      { [field]: who, role },
    ];
    return editMembers(api, path, edit).then(reading.refresh, atName);
  };
  const rowOf = ({ user, group, role }: Member): Row => ({
    Name: user ?? group,
    Type: user === undefined ? 'group' : 'user',
    Role: role,
    Actions: mayChange && (
      <ConfirmButton
        action="Remove"
        subject={user ?? group ?? ''}
        consequence={`They lose the role ${role} in ${project} at once, unless a group gives it too.`}
        danger
        onConfirm={() =>
          editMembers(api, path, (members) =>
            members.filter((each) => each.user !== user || each.group !== group || each.role !== role),
          ).then(reading.refresh)
        }
      />
    ),
  });
  const button = (
    <button type="button" onClick={() => setAdding(true)}>
      Add a member
    </button>
  );
  return (
    <Card title="Members" tools={mayChange && button}>
      <Loaded what="members" reading={reading}>
        {({ spec: { members = [] } }) =>
          members.length === 0 ? (
            <Empty>Nobody is listed.</Empty>
          ) : (
            <Table label="Members" items={members} keyOf={(each) => JSON.stringify(each)} rowOf={rowOf} pageSize={15} />
          )
        }
      </Loaded>
      <p class="muted">
        The groups weft:project:{project}:admin, :member and :viewer have those roles without being listed.
      </p>
      {adding && (
        <FormDialog
          title={`Add a member to ${project}`}
          action="Add"
          fields={FIELDS}
          onSubmit={add}
          onClose={() => setAdding(false)}
        />
      )}
    </Card>
  );
}
