import { randomBytes } from 'node:crypto';
import type { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import type { AgentConfig } from '../resources/config.js';
import { WeftError } from '../resources/errors.js';
import type { JoinToken } from '../resources/messages.js';
import type { StoredHost } from '../resources/stored.js';
import { sha256 } from '../runtime/secrets.js';
import type { Policy } from './commands.js';
import { putRecord, requireRecord } from './records.js';

/** A new token replaces the host's last one. Only its hash is stored. */
export function issueJoinToken(draft: Draft, name: string, ttlMs: number): JoinToken {
  const host = requireRecord(draft, 'hosts', { name }).row;
  const token = `weft-join-${randomBytes(24).toString('base64url')}`;
  const expiresAt = new Date(Date.now() + ttlMs).toISOString();
  draft.put('hosts', name, {
    ...host,
    internal: { ...host.internal, joinToken: { hash: sha256(token), expiresAt, used: false } },
  });
  return { token, expiresAt };
}

export function requireJoinToken(state: State, name: string, tokenHash: string): StoredHost {
  const host = state.get('hosts', name)?.row;
  const token = host?.internal.joinToken;
  if (host && token?.hash === tokenHash && Date.parse(token.expiresAt) > Date.now()) return host;
  throw new WeftError(
    'unauthenticated',
    'the join token is wrong or has expired: make one with "weft host token NAME"',
  );
}

/** Pins the host's key. A used token works again for the same key only, in case the first answer was lost. */
export function join(draft: Draft, name: string, tokenHash: string, keyHash: string): void {
  const host = requireJoinToken(draft, name, tokenHash);
  const { joinToken } = host.internal;
  if (joinToken?.used && host.internal.keyHash !== keyHash)
    throw new WeftError('unauthenticated', 'the join token has been used');
  pinHostKey(
    draft,
    { ...host, internal: { ...host.internal, joinToken: joinToken && { ...joinToken, used: true } } },
    keyHash,
  );
}

function pinHostKey(draft: Draft, host: StoredHost, keyHash: string): void {
  const { name } = host;
  // A second machine under the same name would boot the same microVMs.
  if (
    host.internal.keyHash !== keyHash &&
    (draft.find('microvms', 'host', name).some(({ row }) => row.internal.claim?.instance) ||
      draft.find('remnants', 'host', name).some(({ row }) => row.stray && row.instance))
  ) {
    throw new WeftError(
      'conflict',
      `host ${name} has microVMs under another key; if that machine is gone or was reinstalled, run "weft host rm ${name} --force"`,
    );
  }
  draft.put('hosts', name, { ...host, internal: { ...host.internal, keyHash } });
}

/** The DC whose bundle holds this token. It does not expire: the bundle has the cluster's keys anyway. */
export function dcOfBundle(
  { dcs }: AgentConfig,
  name: string,
  tokenHash: string,
): AgentConfig['dcs'][number] | undefined {
  return dcs.find(({ host }) => host?.name === name && host.tokenHash === tokenHash);
}

/** An appliance's host comes before any admin could make its record, so it is made here. */
export function joinFromBundle(
  draft: Draft,
  name: string,
  dc: AgentConfig['dcs'][number],
  keyHash: string,
  policy: Policy,
): void {
  const spec = { az: dc.name, rack: dc.host?.rack };
  if (!draft.get('hosts', name))
    putRecord(draft, 'hosts', { op: 'put', plural: 'hosts', name, spec, labels: {} }, policy);
  const host = requireRecord(draft, 'hosts', { name }).row;
  if (host.status.phase === 'Ready' && host.internal.keyHash !== keyHash)
    throw new WeftError('conflict', `another machine is running as host ${name}`);
  pinHostKey(draft, host, keyHash);
}

export function requirePinnedKey(state: State, name: string, keyHash: string): void {
  if (state.get('hosts', name)?.row.internal.keyHash === keyHash) return;
  throw new WeftError('unauthenticated', 'the cluster does not know this key: the host was removed, or joined anew');
}
