import type { Pool } from 'undici';
import { z } from 'zod';
import type { Answer, WriteRequest } from '../control/commands.js';
import { MaybeApplied, NotApplied } from '../raft-view/group-commit.js';
import type { View } from '../raft-view/view.js';
import { codeOf, messageOf } from '../resources/errors.js';
import { pause } from '../runtime/waiting.js';
import { Patience } from './patience.js';
import { PEER_ROUTES, type Peers } from './peers.js';

/** How long a write is held, through an election for one. With the waits before it, a refusal comes within 5 s. */
const HOLD_MS = 3500;
const OWN_VIEW_WAIT_MS = 500;
export const NOT_APPLIED_STATUS = 421;

export type WritePath = (request: WriteRequest, signal?: AbortSignal) => Promise<Answer>;

const answerSchema = z.object({
  status: z.int(),
  body: z.looseObject({}).optional(),
  etag: z.string().optional(),
  revision: z.int(),
});
const NEVER_CONNECTED = ['ECONNREFUSED', 'EHOSTUNREACH', 'ENETUNREACH', 'UND_ERR_CONNECT_TIMEOUT'];

async function forward(pool: Pool, request: WriteRequest, signal: AbortSignal): Promise<Answer> {
  let status: number;
  let body: unknown;
  try {
    const response = await pool.request({
      method: 'POST',
      path: PEER_ROUTES.write,
      body: JSON.stringify(request),
      signal,
    });
    status = response.statusCode;
    body = await response.body.json();
  } catch (error) {
    const why = `the leader does not answer (${messageOf(error)})`;
    throw NEVER_CONNECTED.includes(String(codeOf(error))) ? new NotApplied(why) : new MaybeApplied(why);
  }
  if (status === 200) return answerSchema.parse(body);
  throw status === NOT_APPLIED_STATUS
    ? new NotApplied('the leader is changing, or has too many writes waiting')
    : new MaybeApplied('the leader could not commit');
}

/** Sends each write to the leader, here or in another DC. It is tried again only where that cannot apply it twice. */
export function createWritePath(dc: string, view: View, peers: Peers, writeHere: WritePath): WritePath {
  let latest: { leader: string; patience: Patience } | undefined;

  function patienceWith(leader: string, deadline: number): Patience {
    if (latest?.leader === leader && latest.patience.suits(deadline)) return latest.patience;
    const patience = new Patience(deadline, (giveUp) =>
      // A leader that is frozen or cut off never answers, but its successor shows in the view. One that hands over does.
      leader === dc
        ? undefined
        : view.changed.listen(() => peers.leader === leader || peers.healthOf(leader)?.leaving || giveUp()),
    );
    latest = { leader, patience };
    return patience;
  }

  function attempt(request: WriteRequest, deadline: number): Promise<Answer> {
    const { leader } = peers;
    if (leader === undefined)
      throw new NotApplied(view.fresh ? 'there is no leader' : 'this appliance cannot reach a quorum');
    const pool = leader === dc ? undefined : peers.poolOf(leader);
    const patience = patienceWith(leader, deadline);
    return patience.waitFor(pool ? forward(pool, request, patience.signal) : writeHere(request, patience.signal));
  }

  return async (request) => {
    const deadline = performance.now() + (view.fresh ? HOLD_MS : 0);
    let doubt: MaybeApplied | undefined;
    for (;;) {
      try {
        if (!view.fresh && performance.now() >= deadline) throw new NotApplied('this appliance cannot reach a quorum');
        const answer = await attempt(request, deadline);
        if (view.revision < answer.revision) await view.reach(answer.revision, OWN_VIEW_WAIT_MS);
        return answer;
      } catch (error) {
        if (error instanceof MaybeApplied && request.idempotency) doubt = error;
        else if (!(error instanceof NotApplied)) throw error;
        await pause(20);
        if (performance.now() >= deadline) throw doubt ?? error;
      }
    }
  };
}
