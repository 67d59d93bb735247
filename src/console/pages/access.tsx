import type { VNode } from 'preact';
import type { AuditLine, AuditPage } from '../../resources/journal.js';
import { plain } from '../../resources/plain-text.js';
import { may, useCaller } from '../data/context.js';
import { usePolled } from '../data/polled.js';
import { clockOf } from '../parts/format.js';
import { Card, PageHead } from '../parts/pieces.js';
import { Empty, Loaded, Missing } from '../parts/states.js';
import { type Row, Table } from '../parts/table.js';
import { ApiKeys } from './api-keys.js';
import { Members } from './members.js';

function rowOf({ time, user, knownAs, operation, path, status, from, dc }: AuditLine): Row {
  return {
    Time: clockOf(time),
    User: plain(knownAs ?? user),
    Operation: operation,
    Path: path.replace('/api/v1', ''),
    Status: status,
    From: from,
    DC: dc,
  };
}

function Audit({ project }: { project: string }): VNode {
  // Each read searches the files of three gateways.
  const reading = usePolled<AuditPage>(`/api/v1/projects/${project}/audit?since=1d`, 60_000);
  const refresh = (
    <button type="button" onClick={reading.refresh}>
      Refresh
    </button>
  );
  return (
    <Card title="Audit log" tools={refresh}>
      <Loaded what="the audit log" reading={reading}>
        {({ items, missing }) => (
          <>
            <Missing dcs={missing} what="lines" />
            {items.length === 0 ? (
              <Empty>Nobody has tried to change anything in the last day.</Empty>
            ) : (
              <Table
                label="Audit log"
                items={[...items.entries()].reverse()}
                keyOf={([at]) => `${at}`}
                rowOf={([, line]) => rowOf(line)}
                pageSize={10}
              />
            )}
          </>
        )}
      </Loaded>
    </Card>
  );
}

export function Access({ project }: { project: string }): VNode {
  const caller = useCaller();
  const isAdmin = may(caller, 'admin', project);
  const role = caller.admin ? 'cluster admin' : Object.entries(caller.projects).find(([name]) => name === project)?.[1];
  return (
    <>
      <PageHead title="Access">
        <span class="muted">Your role: {role ?? 'none'}</span>
      </PageHead>
      <Members project={project} mayChange={isAdmin} />
      {isAdmin ? (
        <ApiKeys project={project} />
      ) : (
        <p class="muted">API keys and the audit log are for the project's admins.</p>
      )}
      {isAdmin && <Audit project={project} />}
    </>
  );
}
