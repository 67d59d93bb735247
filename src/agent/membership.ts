import { z } from 'zod';
import { PEER_ROUTES, type Peers } from '../gateway/peers.js';
import type { Etcd } from '../raft-view/etcd.js';
import type { View } from '../raft-view/view.js';
import type { AgentConfig } from '../resources/config.js';
import { messageOf, WeftError } from '../resources/errors.js';
import type { Log } from '../runtime/log.js';
import { sha256 } from '../runtime/secrets.js';
import type { Running } from '../runtime/teardown.js';
import { pause } from '../runtime/waiting.js';
import { addressToReach } from './addresses.js';
import { type Disk, requireListed } from './disk.js';
import { type EtcdStart, initialCluster, peerUrls, startEtcdMember } from './etcd-member.js';
import {
  type Answers,
  type Founders,
  memberSchema,
  nameMembers,
  planBlank,
  planMember,
  type Standing,
  standingSchema,
} from './membership-plan.js';
import type { Identity } from './wal-identity.js';

const ASK_MS = 6000;
const CHANGE_MS = 20_000;
const REPEAT_WARNING_MS = 30_000;
/** etcd refuses to start as a new member if the membership has changed since it was admitted. */
const MOST_FAILED_STARTS = 3;

const admissionSchema = z.object({ members: z.array(memberSchema) });

interface MembershipOptions {
  program: string;
  config: AgentConfig;
  disk: Disk;
  /** This DC's own member. */
  etcd: Etcd;
  view: View;
  peers: Peers;
  /** Called, often, once this disk is known to be of the same cluster as its peers. */
  onBelonging(): void;
  log: Log;
  signal: AbortSignal;
}

/** Runs this appliance's etcd member, under an identity that no other disk has had. */
export class Membership {
  /** Settles when `signal` has aborted and etcd has stopped. It rejects if the agent must not go on. */
  readonly done: Promise<void>;
  readonly #urls: Map<string, string>;
  #member: Running | undefined;
  #exits = 0;
  #outvoted = false;
  #said = { text: '', at: 0 };

  constructor(private readonly options: MembershipOptions) {
    this.#urls = peerUrls(options.config);
    this.done = this.#run().finally(() => this.#stopMember());
  }

  standing(): Standing {
    const { state, identity } = this.options.disk;
    return {
      diskId: state.diskId,
      layout: initialCluster(this.#urls),
      blank: !identity && !state.founders && !this.#member,
      founders: state.founders,
      clusterId: identity?.clusterId,
    };
  }

  async #run(): Promise<void> {
    const { disk, view, signal } = this.options;
    while (!signal.aborted) {
      // The pause grows with the time that a round takes, so that slow appliances do not keep each other busy.
      const startedAt = performance.now();
      const wasFresh = view.fresh;
      try {
        if (disk.vanished)
          throw new WeftError('environment', `etcd's data in ${disk.etcdDir} is gone: start again, as a blank disk`);
        await disk.noticeData();
        await (disk.identity ? this.#asMember(disk.identity) : this.#asBlank());
      } catch (error) {
        if (error instanceof WeftError) throw error;
        if (!signal.aborted) this.#say(`cannot take part in the cluster yet: ${messageOf(error)}`);
      }
      if (wasFresh) await pause(disk.state.voters.length === this.#urls.size ? 4000 : 1000, signal);
      else await view.confirmed.until(() => view.fresh, Math.min(2000, 200 + performance.now() - startedAt), signal);
    }
  }

  async #asBlank(): Promise<void> {
    const { config, disk, peers, log, signal } = this.options;
    const { diskId, founders } = disk.state;
    if (founders) return this.#found(founders);
    if (this.#member) return this.#exits < MOST_FAILED_STARTS ? undefined : this.#stopMember();
    const step = planBlank({ dc: config.dc, diskId, layout: initialCluster(this.#urls) }, await this.#askPeers());
    if (step.do === 'wait') return this.#say(step.why);
    if (step.do === 'found') {
      await disk.found(step.founders);
      log.info({ founders: step.founders }, 'founding a cluster');
      return this.#found(step.founders);
    }
    // Nothing of this is saved. Until etcd has data, a repeat just replaces the learner.
    const answer = await peers.ask(step.through, PEER_ROUTES.join, this.#asJoiner(), CHANGE_MS, signal);
    const { members } = admissionSchema.parse(answer);
    await disk.save({ voters: members.filter(({ learner }) => !learner).map(({ name }) => name) });
    log.info({ through: step.through }, 'joining the cluster as a new member');
    await this.#startMember({ state: 'existing', urls: new Map(members.map(({ name, url }) => [name, url])) });
  }

  async #found(founders: Founders): Promise<void> {
    const token = `weft-${sha256(Object.values(founders).sort().join())}`;
    await this.#startMember({ state: 'new', urls: this.#urls, token });
    this.options.onBelonging();
  }

  async #asMember(identity: Identity): Promise<void> {
    const { config, disk, etcd, view, peers, log, signal } = this.options;
    const start = (): Promise<void> => this.#startMember({ state: 'existing', urls: this.#urls });
    // A member that votes alone has a quorum even in the wrong cluster, so it asks before it starts.
    const alone = disk.state.voters.length < 2 && config.dcs.length > 1;
    if (!alone && !this.#outvoted) await start();
    if (view.fresh && this.#member) {
      this.options.onBelonging();
      // An etcd that is restarting is the supervisor's to report.
      await this.#checkMembers(identity).catch((error) =>
        error instanceof WeftError ? Promise.reject(error) : undefined,
      );
      if (!alone) return;
    }
    const answers = await this.#askPeers();
    const step = planMember(identity, answers);
    if (step.do === 'rejoin') {
      log.warn(
        `this disk's etcd member was removed: setting its data aside in ${disk.etcdDir}.removed, and joining anew`,
      );
      await this.#stopMember();
      return disk.setAside();
    }
    if (step.do === 'differ' && step.outvoted) this.#outvoted = true;
    else if ([...answers.values()].every(Boolean)) this.#outvoted = false;
    if (this.#outvoted) {
      this.#say(
        'this disk is from another cluster than the other DCs, and is left as it is. Put back the right disk, or run "weft appliance reset" here to join them blank',
      );
      return this.#stopMember();
    }
    if (step.do === 'differ')
      this.#say(
        `DC ${step.from.join(' and ')} holds another cluster than this disk: reset the one that does not belong`,
      );
    await start();
    // A learner answers once it has caught up.
    if (step.do === 'promote' && (await etcd.status(1000).catch(() => false)))
      await peers.ask(step.through, PEER_ROUTES.promote, this.#asJoiner(), CHANGE_MS, signal);
  }

  async #checkMembers({ memberId }: Identity): Promise<void> {
    const { config, disk, etcd } = this.options;
    const members = nameMembers(await etcd.members(), this.#urls);
    const voters = members
      .filter(({ learner }) => !learner)
      .map(({ name }) => name)
      .sort();
    requireListed(config, voters);
    if (voters.join() !== disk.state.voters.join()) await disk.save({ voters });
    // One DC can change its address freely, and those that join later must find it.
    const { url } = this.#asJoiner();
    if (members.some((member) => member.id === memberId && member.url !== url)) await etcd.moveMember(memberId, url);
  }

  #asJoiner(): { dc: string; url: string } {
    const { dc } = this.options.config;
    return { dc, url: this.#urls.get(dc) ?? '' };
  }

  async #askPeers(): Promise<Answers> {
    const { config, peers, signal } = this.options;
    const ask = async (dc: string): Promise<[string, Standing | undefined]> => {
      const answer = await peers.ask(dc, PEER_ROUTES.standing, {}, ASK_MS, signal).catch(() => undefined);
      return [dc, standingSchema.safeParse(answer).data];
    };
    return new Map(await Promise.all([...this.#urls.keys()].filter((dc) => dc !== config.dc).map(ask)));
  }

  async #startMember(start: EtcdStart): Promise<void> {
    const { program, config, disk, log, signal } = this.options;
    if (this.#member || signal.aborted) return;
    this.#exits = 0;
    this.#member = await startEtcdMember(program, config, addressToReach(config, config.dc), log, {
      ...start,
      // On an empty folder, etcd would take up its old identity again.
      isHeld: () => disk.vanished,
      onExit: () => this.#exits++,
    });
  }

  async #stopMember(): Promise<void> {
    await this.#member?.stop();
    this.#member = undefined;
  }

  #say(text: string): void {
    const at = performance.now();
    if (text === this.#said.text && at - this.#said.at < REPEAT_WARNING_MS) return;
    this.#said = { text, at };
    this.options.log.warn(text);
  }
}
