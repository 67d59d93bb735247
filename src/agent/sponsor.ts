// What an agent does for a peer that is not a voting member yet.

import { z } from 'zod';
import type { PeerHandlers } from '../gateway/peer-server.js';
import { PEER_ROUTES, type Peers } from '../gateway/peers.js';
import type { Etcd, Member } from '../raft-view/etcd.js';
import { EPOCH_KEY } from '../raft-view/keys.js';
import type { View } from '../raft-view/view.js';
import type { AgentConfig } from '../resources/config.js';
import type { Log } from '../runtime/log.js';
import { peerUrls } from './etcd-member.js';
import { nameMembers, planAdmission, type Standing } from './membership-plan.js';

const joinerSchema = z.object({ dc: z.string(), url: z.string() });

interface SponsorOptions {
  config: AgentConfig;
  etcd: Etcd;
  view: View;
  peers: Peers;
  standing(): Standing;
  log: Log;
}

export function sponsorHandlers({ config, etcd, view, peers, standing, log }: SponsorOptions): PeerHandlers {
  const urls = peerUrls(config);

  // etcd lists members from its own memory. After a linearizable read, that holds every change made before.
  async function confirmedMembers(): Promise<Member[]> {
    await etcd.range({ key: EPOCH_KEY, count_only: true }, 1500);
    return nameMembers(await etcd.members(), urls);
  }

  function parseJoiner(body: unknown): z.output<typeof joinerSchema> {
    const joiner = joinerSchema.parse(body);
    if (joiner.dc === config.dc || urls.get(joiner.dc) !== joiner.url)
      throw new Error(
        `the config of DC ${config.dc} has no peer ${joiner.dc} at ${joiner.url}: give every DC the same dcs`,
      );
    return joiner;
  }

  async function admit(body: unknown): Promise<{ members: Member[] }> {
    const joiner = parseJoiner(body);
    const plan = planAdmission(joiner, await confirmedMembers(), (dc) => peers.healthOf(dc));
    if ('refusal' in plan) throw new Error(plan.refusal);
    for (const { id, name } of plan.remove) {
      await etcd.removeMember(id);
      log.warn({ member: name, for: joiner.dc }, 'removed an etcd member, to make room for a new one');
    }
    const members = await etcd.addLearner(joiner.url);
    log.info({ member: joiner.dc }, 'added a learner to etcd');
    return { members: nameMembers(members, urls) };
  }

  let admitting = false;
  return {
    [PEER_ROUTES.standing]: async (): Promise<Standing> => ({
      ...standing(),
      members: view.fresh ? await confirmedMembers().catch(() => undefined) : undefined,
    }),
    [PEER_ROUTES.join]: async (body) => {
      if (admitting) throw new Error('another DC is joining, and only one can at a time');
      admitting = true;
      try {
        return await admit(body);
      } finally {
        admitting = false;
      }
    },
    [PEER_ROUTES.promote]: async (body) => {
      const { dc, url } = parseJoiner(body);
      const learner = (await confirmedMembers()).find((member) => member.learner && member.url === url);
      if (learner) {
        await etcd.promote(learner.id);
        log.info({ member: dc }, 'promoted a learner to a voting member');
      }
      return {};
    },
  };
}
