// What a gateway and a host's proxy say to each other, in headers that neither a caller nor a guest can set.

import { HOP_BY_HOP } from './header-lists.js';

const PREFIX = 'weft-proxy-v1-';

export const wire = {
  /** `reserve`, `release` or `ping`. Without it, the request is a call. */
  ask: `${PREFIX}ask`,
  instance: `${PREFIX}instance`,
  /** Names a reserved slot. */
  token: `${PREFIX}token`,
  /** On a reservation: wait in line. On its answer: it had to. */
  queued: `${PREFIX}queued`,
  /** The call goes to the replica's own path. */
  ownPath: `${PREFIX}own-path`,
  /** The body's first byte is not the caller's. undici sends no headers before it has a byte of a stream. */
  padded: `${PREFIX}padded`,
  /** On each answer that is the host's own, and not a replica's. */
  outcome: `${PREFIX}outcome`,
  /** URI-encoded. */
  detail: `${PREFIX}detail`,
} as const;

/** The upgrade that a host answers itself, with a connection to the replica's port. */
export const TUNNEL = `${PREFIX}tunnel`;

/** No replica has seen the call. */
export type Refusal = 'full' | 'gone';
export type Outcome = Refusal | 'done' | 'failed' | 'timeout';

/** How long a reservation may wait in a host's line. */
export const HOLD_MS = 1000;
/** Of a call's headers, and of an answer's. The link between gateway and host has room for twice that. */
export const MOST_HEADER_BYTES = 64 * 1024;
/** Of the body with which a replica declines an upgrade. */
export const MOST_DECLINE_BYTES = 64 * 1024;

/** Names and values in turn, with the names in lower case, less those of one hop and those in `without`. */
export function endToEnd(raw: readonly string[], ...without: string[]): string[] {
  const kept: string[] = [];
  for (let at = 0; at < raw.length; at += 2) {
    const name = raw[at]?.toLowerCase() ?? '';
    if (HOP_BY_HOP.has(name) || name.startsWith(PREFIX) || without.includes(name)) continue;
    kept.push(name, raw[at + 1] ?? '');
  }
  return kept;
}
