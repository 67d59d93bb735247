import type { Draft } from '../raft-view/draft.js';
import type { Entry, State } from '../raft-view/state.js';
import { listSome, WeftError } from '../resources/errors.js';
import { kinds, type Plural } from '../resources/kinds.js';
import { etagOf, recordId, type Tables } from '../resources/stored.js';
import {
  type DeleteCommand,
  type Outcome,
  type Policy,
  type Precondition,
  type PutCommand,
  recordOutcome,
  type Target,
} from './commands.js';
import { noSuch, requireProject } from './grants.js';
import { kindRules } from './kind-rules.js';

export function requireRecord<P extends Plural>(state: State, plural: P, target: Target): Entry<Tables[P]> {
  requireProject(state, target.project);
  const entry = state.get(plural, recordId(target));
  if (!entry) throw noSuch(kinds[plural].noun, recordId(target));
  return entry;
}

/** Whether an If-Match or If-None-Match header names the record. */
function matchesTag(header: string, row: Tables[Plural] | undefined): boolean {
  return row !== undefined && header.split(',').some((tag) => ['*', etagOf(row)].includes(tag.trim()));
}

export function checkPrecondition(
  { ifMatch, ifNoneMatch, name }: Precondition & Target,
  row: Tables[Plural] | undefined,
): void {
  if (ifMatch !== undefined && !matchesTag(ifMatch, row)) {
    throw new WeftError(
      'precondition_failed',
      `${name} ${row ? 'has changed since it was read' : 'does not exist'} (If-Match)`,
    );
  }
  if (ifNoneMatch !== undefined && matchesTag(ifNoneMatch, row)) {
    throw new WeftError('precondition_failed', `${name} already exists (If-None-Match)`);
  }
}

/** Stores `row`, and answers with the record. */
export function store<P extends Plural>(
  draft: Draft,
  plural: P,
  row: Tables[P],
  status: number,
  policy: Policy,
): Outcome {
  const { write } = kindRules[plural];
  if (write) write(draft, row, policy);
  else draft.put(plural, recordId(row), row);
  return recordOutcome(status, requireRecord(draft, plural, row));
}

export function putRecord<P extends Plural>(draft: Draft, plural: P, command: PutCommand, policy: Policy): Outcome {
  requireProject(draft, command.project);
  const old = draft.get(plural, recordId(command))?.row;
  checkPrecondition(command, old);
  const rules = kindRules[plural];
  if (old || !rules.create)
    return store(draft, plural, rules.admit(draft, command, old, policy), old ? 200 : 201, policy);
  const { row, shown } = rules.create(command, policy);
  draft.put(plural, recordId(row), row);
  return recordOutcome(201, { ...requireRecord(draft, plural, row), row: shown });
}

export function deleteRecord<P extends Plural>(draft: Draft, plural: P, command: DeleteCommand): Outcome {
  if (command.ifMatch !== undefined) checkPrecondition(command, draft.get(plural, recordId(command))?.row);
  const entry = requireRecord(draft, plural, command);
  checkPrecondition(command, entry.row);
  const rules = kindRules[plural];
  const users = rules.usedBy(draft, entry.row);
  if (users.length > 0 && !(command.force && rules.canForce)) {
    const advice = rules.canForce ? '; move or delete those, or force it if the machine is gone for good' : '';
    throw new WeftError(
      'in_use',
      `${kinds[plural].noun} ${entry.id} is in use by ${listSome(users.sort(), 10)}${advice}`,
    );
  }
  // No body: it would be kept for the idempotency key, and a delete must free space.
  const remaining = rules.beginDelete?.(draft, entry.row, command.force);
  if (remaining) draft.put(plural, entry.id, remaining);
  else draft.delete(plural, entry.id);
  return { status: remaining ? 202 : 204 };
}
