// What a gateway asks of the leader, and what it gets back. All of it is plain JSON.

import { UNCOMMITTED } from '../raft-view/draft.js';
import type { Entry } from '../raft-view/state.js';
import type { BackupHeader, BackupRow } from '../resources/backup.js';
import type { AgentConfig } from '../resources/config.js';
import type { Problem } from '../resources/errors.js';
import type { HostAction } from '../resources/host.js';
import type { ImageSource } from '../resources/image-source.js';
import type { Plural } from '../resources/kinds.js';
import type { Manifest } from '../resources/manifest.js';
import type { MicroVmAction } from '../resources/microvm.js';
import { parseDuration } from '../resources/quantity.js';
import { etagOf, publicRecord, type Tables } from '../resources/stored.js';
import type { Release } from '../resources/stored-release.js';
import type { UsageBatch } from '../resources/stored-usage.js';
import type { FoundWeights } from '../resources/weights.js';
import type { Keyring } from '../runtime/secrets.js';
import type { Identity, Need } from './grants.js';

export interface Target {
  project?: string | undefined;
  name: string;
}

/** The headers of the same names. */
export interface Precondition {
  ifMatch?: string | undefined;
  ifNoneMatch?: string | undefined;
}

export interface PutCommand extends Target, Precondition {
  op: 'put';
  plural: Plural;
  spec: unknown;
  labels: Record<string, string>;
}

export interface DeleteCommand extends Target, Precondition {
  op: 'delete';
  plural: Plural;
  force?: boolean;
}

export type RestoreStep =
  | { step: 'begin'; header: BackupHeader }
  | { step: 'rows'; backup: string; rows: BackupRow[] }
  | { step: 'end'; backup: string };

export type Command =
  | PutCommand
  | DeleteCommand
  | ({ op: 'act'; action: MicroVmAction; force?: boolean | undefined } & Target & Precondition)
  | ({ op: 'roll-back'; to?: number | undefined } & Target & Precondition)
  | ({ op: 'cancel-task' } & Target & Precondition)
  | ({ op: 'act-on-host'; action: HostAction; name: string } & Precondition)
  | ({ op: 'acquire'; ttl: string } & Target)
  | ({ op: 'renew' | 'release'; lease: string } & Target)
  | { op: 'apply'; records: Manifest[]; together: boolean; parts: number }
  | ({ op: 'import-image'; digest: string } & Target)
  | ({ op: 'restore' } & RestoreStep)
  | { op: 'discard-stray'; name: string; id: string }
  | { op: 'record-user' }
  | { op: 'record-usage'; dc: string; batch: UsageBatch }
  | { op: 'issue-join-token'; name: string; ttlMs: number }
  | { op: 'join'; name: string; tokenHash: string; keyHash: string };

/** What the gateway found for each record that names an image outside the store, by `KIND ID`. */
export type Pins = Record<
  string,
  { source: ImageSource; shared?: boolean } | FoundWeights | { release: Release } | { problem: Problem }
>;

export interface WriteRequest {
  identity: Identity;
  /** Checked again by the leader, whose state may be newer than the gateway's. */
  need: Need;
  command: Command;
  requestId?: string | undefined;
  /** Apart from the command, because a repeat may find other ones. */
  pins?: Pins | undefined;
  idempotency?: { key: string; keptMs: number } | undefined;
}

/** Whose share of the writes it takes: its project's, or outside projects its user's. */
export function ownerOf({ need, identity }: WriteRequest): string {
  return need.project ?? `user/${identity.user}`;
}

/** Who is writing, and the settings that end up in records. */
export interface Policy {
  identity: Identity;
  moveLeaseMs: number;
  reserveAfterMs: number;
  limits: AgentConfig['limits'];
  keyring: Keyring;
  pins: Pins;
}

/** Gives the policy for each write. */
export function policiesOf(
  { moveLease, reserveAfter, limits }: AgentConfig,
  keyring: Keyring,
): (identity: Identity, pins?: Pins) => Policy {
  const [moveLeaseMs, reserveAfterMs] = [parseDuration(moveLease), parseDuration(reserveAfter)];
  return (identity, pins = {}) => ({ identity, keyring, pins, limits, moveLeaseMs, reserveAfterMs });
}

export interface Outcome {
  status: number;
  body?: object | undefined;
  etag?: string;
}

export interface Answer extends Outcome {
  revision: number;
}

/** Stands for the commit's revision at the top level of a body. No name or number can look like it. */
export const COMMIT_REVISION = '\0revision';

export function withRevision(outcome: Outcome, revision: number): Outcome {
  if (!outcome.body) return outcome;
  const body: Record<string, unknown> = { ...outcome.body };
  for (const name in body) if (body[name] === COMMIT_REVISION) body[name] = String(revision);
  return { ...outcome, body };
}

export function recordOutcome(status: number, { row, revision }: Entry<Tables[Plural]>): Outcome {
  return {
    status,
    body: publicRecord(row, revision === UNCOMMITTED ? COMMIT_REVISION : String(revision)),
    etag: etagOf(row),
  };
}
