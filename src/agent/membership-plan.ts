// The decisions of etcd membership, as pure functions.

import { z } from 'zod';
import type { Member } from '../raft-view/etcd.js';
import type { Identity } from './wal-identity.js';

/** The disk id of each DC that founded the cluster. */
export const foundersSchema = z.record(z.string(), z.string());
export type Founders = z.output<typeof foundersSchema>;

export const memberSchema = z.object({ id: z.string(), name: z.string(), url: z.string(), learner: z.boolean() });

/** What an agent tells its peers about its disk. */
export const standingSchema = z.object({
  diskId: z.string(),
  /** The DCs of its config, with their etcd URLs. */
  layout: z.string(),
  blank: z.boolean(),
  founders: foundersSchema.optional(),
  clusterId: z.string().optional(),
  /** Present only if a quorum has confirmed it since the question came. */
  members: z.array(memberSchema).optional(),
});
export type Standing = z.output<typeof standingSchema>;

/** By DC. Undefined for one that does not answer. */
export type Answers = ReadonlyMap<string, Standing | undefined>;

export type BlankStep =
  { do: 'found'; founders: Founders } | { do: 'join'; through: string } | { do: 'wait'; why: string };

function heard(answers: Answers): (Standing & { dc: string })[] {
  return [...answers].flatMap(([dc, standing]) => (standing ? [{ ...standing, dc }] : []));
}

export function planBlank(own: { dc: string; diskId: string; layout: string }, answers: Answers): BlankStep {
  const peers = heard(answers);
  const founder = peers.find(({ founders }) => founders?.[own.dc] === own.diskId);
  const allBlank = peers.length === answers.size && peers.every(({ blank }) => blank);
  const differing = (founder ? [founder] : allBlank ? peers : []).find(({ layout }) => layout !== own.layout);
  if (differing)
    return { do: 'wait', why: `DC ${differing.dc} has other dcs or ports in its config: give every DC the same` };
  if (founder?.founders) return { do: 'found', founders: founder.founders };
  if (allBlank)
    return { do: 'found', founders: Object.fromEntries([own, ...peers].map(({ dc, diskId }) => [dc, diskId])) };
  if (new Set(peers.flatMap(({ clusterId }) => clusterId ?? [])).size > 1)
    return { do: 'wait', why: 'the other two DCs hold different clusters: reset the one whose disk does not belong' };
  const sponsor = peers.find(({ members }) => members);
  if (sponsor) return { do: 'join', through: sponsor.dc };
  const states = [...answers]
    .map(([dc, standing]) => `${dc} ${standing ? (standing.blank ? 'is blank' : 'has no quorum') : 'does not answer'}`)
    .join(', ');
  const remedy = peers.every(({ blank }) => blank)
    ? 'A new cluster needs all three DCs running; an existing one needs its other two'
    : 'Bring back the other members. If their disks are lost, see "A lost quorum" in docs/recovery.md';
  return { do: 'wait', why: `this disk is blank, and there is no quorum to join (${states}). ${remedy}` };
}

export type MemberStep =
  | { do: 'run' }
  | { do: 'promote'; through: string }
  | { do: 'rejoin' }
  /** `outvoted`: both other DCs agree on another cluster, so this disk is the stranger. */
  | { do: 'differ'; from: string[]; outvoted: boolean };

export function planMember({ clusterId, memberId }: Identity, answers: Answers): MemberStep {
  const peers = heard(answers);
  for (const { dc, members } of peers.filter((peer) => peer.clusterId === clusterId)) {
    if (!members) continue;
    const own = members.find(({ id }) => id === memberId);
    // An id is never given again, so its absence from a confirmed list is for good.
    if (!own) return { do: 'rejoin' };
    return own.learner ? { do: 'promote', through: dc } : { do: 'run' };
  }
  const others = peers.filter((peer) => peer.clusterId !== undefined && peer.clusterId !== clusterId);
  if (others.length === 0) return { do: 'run' };
  const outvoted = others.length === 2 && others[0]?.clusterId === others[1]?.clusterId;
  return { do: 'differ', from: others.map(({ dc }) => dc), outvoted };
}

/**
 * Which members must go before `joiner` is added: its DC's old one, and a learner that holds etcd's one place for a
 * learner while its agent is gone. `members` has the names that `nameMembers` gives.
 */
export function planAdmission(
  joiner: { dc: string; url: string },
  members: readonly Member[],
  healthOf: (dc: string) => { ready: boolean } | undefined,
): { remove: Member[] } | { refusal: string } {
  // A blank agent is never ready, so the request is a late one, or from another machine.
  if (healthOf(joiner.dc)?.ready) return { refusal: `DC ${joiner.dc} is a healthy member, and is not replaced` };
  const isOld = ({ name, url }: Member): boolean => name === joiner.dc || url === joiner.url;
  const ahead = members.find((member) => member.learner && !isOld(member) && healthOf(member.name));
  return ahead
    ? { refusal: `DC ${ahead.name} is joining, and only one can at a time` }
    : { remove: members.filter((member) => isOld(member) || member.learner) };
}

/** etcd has no name for a member until that has started. `urls` is by DC. */
export function nameMembers(members: readonly Member[], urls: ReadonlyMap<string, string>): Member[] {
  return members.map((member) => ({
    ...member,
    name: member.name || ([...urls].find(([, url]) => url === member.url)?.[0] ?? member.id),
  }));
}
