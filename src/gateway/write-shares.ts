import { ownerOf } from '../control/commands.js';
import { quote, WeftError } from '../resources/errors.js';
import type { WritePath } from './write-path.js';

/** Enough to fill a batch's time. It is the most that a flood through one gateway puts in the leader's queue. */
const UNDER_WAY = 128;
const LONGEST_WAIT_MS = 1500;

interface Share {
  underWay: number;
  /** Oldest first. */
  waiting: Set<() => void>;
}

function nextFreeIn({ waiting }: Share, owner: string, waitMs: number): Promise<void> {
  return new Promise((resolve, reject) => {
    const start = (): void => {
      clearTimeout(timer);
      resolve();
    };
    const timer = setTimeout(() => {
      waiting.delete(start);
      reject(new WeftError('unavailable', `the writes of ${quote(owner)} come too fast; this one changed nothing`));
    }, waitMs);
    waiting.add(start);
  });
}

/** Lets each project have only so many writes under way. Outside projects, that holds for each user. */
export function withShares(write: WritePath, slowness: number): WritePath {
  const shares = new Map<string, Share>();
  return async (request, signal) => {
    const owner = ownerOf(request);
    const share = shares.get(owner) ?? { underWay: 0, waiting: new Set() };
    shares.set(owner, share);
    if (share.underWay < UNDER_WAY) share.underWay++;
    else await nextFreeIn(share, owner, LONGEST_WAIT_MS * slowness);
    try {
      return await write(request, signal);
    } finally {
      const [next] = share.waiting;
      if (next) {
        share.waiting.delete(next);
        next();
      } else if (--share.underWay === 0) shares.delete(owner);
    }
  };
}
