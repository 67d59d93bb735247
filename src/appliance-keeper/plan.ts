import type { Trial } from './releases.js';

/** Long enough for a stalled disk. A frozen appliance is out of DNS within seconds anyway. */
const HUNG_AFTER_MS = 120_000;
const FIRST_ANSWER_WITHIN_MS = 900_000;

/** What the host knows of the appliance's guest. */
export interface Sighting {
  /** Whether it was booted from the release that is wanted now. */
  wanted: boolean;
  /** Why it ended by itself; true if it was stopped. */
  ended: string | boolean;
  /** Since its boot, or its adoption. */
  ageMs: number;
  health: 'ready' | 'alive' | 'silent';
  /** Undefined if it has never answered. */
  silentMs: number | undefined;
}

type Step = { act: 'wait' | 'boot' | 'keep-trial' } | { act: 'stop' | 'roll-back'; why: string };

export function planAppliance(
  guest: Sighting | undefined,
  trial: Pick<Trial, 'timeoutMs' | 'needsQuorum'> | undefined,
): Step {
  if (!guest) return { act: 'boot' };
  const { wanted, ended, ageMs, health, silentMs } = guest;
  if (ended) return trial && wanted && ended !== true ? { act: 'roll-back', why: ended } : { act: 'boot' };
  if (!wanted) return { act: 'stop', why: 'its image or its bundle has changed' };
  if (trial) {
    if (health === 'ready' || (health === 'alive' && !trial.needsQuorum)) return { act: 'keep-trial' };
    const what = health === 'alive' ? 'reached no quorum' : 'did not answer';
    return ageMs > trial.timeoutMs
      ? { act: 'roll-back', why: `it ${what} within ${trial.timeoutMs / 1000} s` }
      : { act: 'wait' };
  }
  const hung = silentMs === undefined ? ageMs > FIRST_ANSWER_WITHIN_MS : silentMs > HUNG_AFTER_MS;
  return hung ? { act: 'stop', why: 'its gateway has not answered for minutes' } : { act: 'wait' };
}
