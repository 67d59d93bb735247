import type { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import { kinds } from '../resources/kinds.js';
import type { Identity } from './grants.js';
import { revise } from './revise.js';

/** Tokens of one user may differ in their scopes, so one that lacks the email address says nothing about it. */
export function isRecorded(state: State, { user, issuer, email }: Identity): boolean {
  const status = state.get('users', user)?.row.status;
  return status?.issuer === issuer && (email === undefined || status.email === email);
}

export function recordUser(draft: Draft, { user, issuer, subject, email }: Identity): void {
  const old = draft.get('users', user)?.row;
  const row = revise(kinds.users, { name: user, spec: {}, labels: old?.labels ?? {} }, old);
  draft.put('users', user, { ...row, status: { ...row.status, issuer, subject, email: email ?? old?.status.email } });
}
