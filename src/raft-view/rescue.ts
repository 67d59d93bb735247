import { messageOf } from '../resources/errors.js';
import type { Log } from '../runtime/log.js';
import { startLoop } from '../runtime/waiting.js';
import type { Etcd } from './etcd.js';

/** So that two agents do not both reach for it, each waits by its rank. */
const PATIENCE_MS = 300;

const TAKING_OFFICE_MS = 2500;

export interface RescueOptions {
  dc: string;
  rank: number;
  /** As the view's. */
  slowness: number;
  etcd: Etcd;
  /** Whether this agent, or one that it hears, is in office. */
  anyoneLeads(): boolean;
  /** What is wrong with that DC's agent, if it is silent to every agent that this one can ask, or answers out of office. */
  troubleOf(dc: string): 'silent' | 'idle' | undefined;
  connectTo(dc: string): Etcd;
  log: Log;
  signal: AbortSignal;
}

/** Takes Raft leadership from an etcd member that lives while its agent does not lead. Nobody could write otherwise. */
export function startRescue({
  dc,
  rank,
  slowness,
  etcd,
  anyoneLeads,
  troubleOf,
  connectTo,
  log,
  signal,
}: RescueOptions): void {
  const names = new Map<string, string>();
  let suspect: { dc: string; since: number } | undefined;
  const pass = async (): Promise<void> => {
    if (anyoneLeads()) {
      suspect = undefined;
      return;
    }
    const { id, leader } = await etcd.status(1000);
    if (leader !== '0' && !names.has(leader))
      for (const member of await etcd.members()) names.set(member.id, member.name);
    const leading = names.get(leader);
    const trouble = leading && leading !== dc ? troubleOf(leading) : undefined;
    if (!leading || !trouble) {
      suspect = undefined;
      return;
    }
    if (suspect?.dc !== leading) suspect = { dc: leading, since: performance.now() };
    if (
      performance.now() - suspect.since <
      slowness * ((rank + 1) * PATIENCE_MS + (trouble === 'idle' ? TAKING_OFFICE_MS : 0))
    )
      return;
    suspect = undefined;
    const theirs = connectTo(leading);
    await theirs.moveLeadershipTo(id).finally(() => theirs.close());
    log.warn({ from: leading, trouble }, 'took Raft leadership from a member whose agent does not lead');
  };
  startLoop(pass, {
    everyMs: 200 * slowness,
    signal,
    onError: (error) => log.debug({ cause: messageOf(error) }, 'cannot move Raft leadership'),
  });
}
