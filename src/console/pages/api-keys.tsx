import type { VNode } from 'preact';
import { useState } from 'preact/hooks';
import { type ApiKey, apiKeyKind, keyRoles } from '../../resources/api-key.js';
import { collectionPath } from '../../resources/kind.js';
import { parseDuration } from '../../resources/quantity.js';
import { useApi } from '../data/context.js';
import { useLiveList } from '../data/live-list.js';
import { ConfirmButton, Dialog, useWork } from '../parts/dialog.js';
import { createRecord, FormDialog, NAME_FIELD } from '../parts/form.js';
import { type Field, listOf } from '../parts/form-values.js';
import { Card, Output } from '../parts/pieces.js';
import { Empty, Failure, Loaded } from '../parts/states.js';
import { cellsOf, type Row, Table } from '../parts/table.js';

const FIELDS: Field[] = [
  NAME_FIELD,
  { path: 'spec.role', label: 'Role', hint: 'An invoker may only call functions and models', options: keyRoles },
  { path: 'spec.functions', label: 'Only these functions', hint: 'For an invoker', parse: listOf(String) },
  { path: 'spec.models', label: 'Only these models', hint: 'For an invoker', parse: listOf(String) },
  {
    path: 'spec.expiresAt',
    label: 'Expires',
    options: [
      ['', 'never'],
      ['1d', 'in a day'],
      ['30d', 'in 30 days'],
      ['365d', 'in a year'],
    ],
    parse: (span) => new Date(Date.now() + parseDuration(span)).toISOString(),
  },
];

function NewKey({ created: { name, status }, onClose }: { created: ApiKey; onClose(): void }): VNode {
  const { error, run } = useWork();
  const [copied, setCopied] = useState(false);
  const key = status.key ?? '';
  return (
    <Dialog title={`API key ${name}`} wide onClose={onClose}>
      <p>Copy it now. It is not stored, so it cannot be shown again.</p>
      <Output label="The key">{key}</Output>
      {error !== undefined && <Failure error={error} />}
      <div class="buttons">
        <button type="button" onClick={() => run(() => navigator.clipboard.writeText(key).then(() => setCopied(true)))}>
          {copied ? 'Copied' : 'Copy'}
        </button>
        <button type="button" class="primary" onClick={onClose}>
          Done
        </button>
      </div>
    </Dialog>
  );
}

export function ApiKeys({ project }: { project: string }): VNode {
  const api = useApi();
  const path = collectionPath(apiKeyKind, project);
  const reading = useLiveList(apiKeyKind, project);
  const [adding, setAdding] = useState(false);
  const [created, setCreated] = useState<ApiKey>();
  const rowOf = ({ name, spec, status }: ApiKey): Row => ({
    Name: name,
    ...cellsOf(apiKeyKind.columns(spec, status)),
    Actions: (
      <ConfirmButton
        action="Revoke"
        subject={`API key ${name}`}
        consequence="It stops working at once in every DC, and the calls that it has under way are ended."
        danger
        onConfirm={() => api.json(`${path}/${name}`, { method: 'DELETE' })}
      />
    ),
  });
  const button = (
    <button type="button" onClick={() => setAdding(true)}>
      New API key
    </button>
  );
  return (
    <Card title="API keys" tools={button}>
      <Loaded what="API keys" reading={reading}>
        {(keys) =>
          keys.length === 0 ? (
            <Empty>{project} has no API keys.</Empty>
          ) : (
            <Table label="API keys" items={keys} keyOf={({ name }) => name} rowOf={rowOf} pageSize={15} />
          )
        }
      </Loaded>
      {adding && (
        <FormDialog
          title={`New API key in ${project}`}
          action="Create"
          fields={FIELDS}
          onSubmit={(values) => createRecord<ApiKey>(api, path, values).then(setCreated)}
          onClose={() => setAdding(false)}
        />
      )}
      {created && !adding && <NewKey created={created} onClose={() => setCreated(undefined)} />}
    </Card>
  );
}
