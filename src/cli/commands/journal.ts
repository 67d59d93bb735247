import type { AuditOptions } from '../../client/journal.js';
import type { AuditLine, ClusterEvent } from '../../resources/journal.js';
import { kinds } from '../../resources/kinds.js';
import { plain } from '../../resources/plain-text.js';
import { type Globals, openContext } from '../context.js';
import { type Format, print, printItem, printTable, type Row } from '../output.js';
import { stopSignal, tell } from '../terminal.js';

interface Scope extends Globals {
  limit?: number;
  allProjects?: boolean;
}

function toSecond(time: string): string {
  return time.replace(/\.\d+Z$/, 'Z');
}

/** In columns of fixed widths, since later lines are not known yet. */
function printEvent(format: Format, event: ClusterEvent, withProject: boolean): void {
  const { time, type, kind, project, name, phase, message, user, knownAs } = event;
  const noun = Object.values(kinds).find((each) => each.name === kind)?.noun ?? 'dc';
  const subject = `${noun} ${withProject && project ? `${project}/` : ''}${name}`;
  const what = type === 'Status' ? [phase, message] : [type, phase && type === 'Created' ? `(${phase})` : '', message];
  const line = [
    toSecond(time),
    subject.padEnd(28),
    (knownAs ?? user ?? '-').padEnd(12),
    what.filter(Boolean).join(' '),
  ];
  printItem(format, event, () => console.log(plain(line.join('  ')).replaceAll('\n', ' ')));
}

export async function events(options: Scope & { follow?: boolean }, kind?: string, name?: string): Promise<void> {
  const { client, project: own } = await openContext(options);
  const isOutside = kind !== undefined && !Object.values(kinds).some((each) => each.name === kind && each.inProject);
  const usual = kind === 'Project' ? (name ?? own) : isOutside ? undefined : own;
  const project = options.allProjects ? undefined : usual;
  const { output, limit, follow } = options;
  const signal = follow ? stopSignal() : undefined;
  const page = await client.events.list({ project, kind, name, limit, signal });
  const printOne = (event: ClusterEvent): void => printEvent(output, event, project === undefined);
  if (!follow)
    return print(output, page, () =>
      page.items.length > 0 ? page.items.forEach(printOne) : tell('There are no recent events.'),
    );
  page.items.forEach(printOne);
  for await (const event of client.events.watch({ project, kind, name, after: page.revision, signal })) printOne(event);
}

function rowOf({ time, dc, user, knownAs, from, operation, path, status, requestId }: AuditLine): Row {
  return {
    TIME: toSecond(time),
    USER: knownAs ?? user,
    OPERATION: operation,
    PATH: path.replace('/api/v1', ''),
    STATUS: status,
    DC: dc,
    FROM: from,
    'REQUEST ID': requestId,
  };
}

export async function audit(options: Scope & AuditOptions): Promise<void> {
  const { client, project } = await openContext(options);
  const page = await client.audit({ ...options, project: options.allProjects ? undefined : project });
  print(options.output, page, () =>
    page.items.length > 0 ? printTable(page.items.map(rowOf)) : tell('The audit log has no such call.'),
  );
  for (const dc of page.missing) tell(`warning: DC ${dc} did not answer, so the calls to its gateway are left out`);
}
