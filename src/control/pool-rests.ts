import { type Commit, changesTo } from '../raft-view/history.js';
import { CONSTRAINTS } from './placement-inputs.js';

const FIRST_MS = 1000;
const MOST_MS = 30_000;
/** Its replicas' clocks are read only in a step. */
const MOST_WITH_GUESTS_MS = 4000;
/** A change to any of these may let any pool grow. */
const SHARED = ['hosts', 'flavors', 'secrets', 'remnants', 'volumes', ...CONSTRAINTS] as const;

interface Blocked {
  project: string;
  obstacle: string;
  hasGuests: boolean;
}

/** The pools that keep meeting the same obstacle, and so sit out more and more ticks. */
export class PoolRests {
  readonly #rests = new Map<string, Blocked & { ms: number; until: number }>();

  isResting(id: string, now: number): boolean {
    return now < (this.#rests.get(id)?.until ?? 0);
  }

  /** Takes the outcome of each step. */
  note(id: string, blocked: Blocked | undefined, now: number): void {
    const before = this.#rests.get(id);
    this.#rests.delete(id);
    if (!blocked) return;
    const longer = before?.obstacle === blocked.obstacle ? Math.max(FIRST_MS, before.ms * 2) : 0;
    const ms = Math.min(longer, blocked.hasGuests ? MOST_WITH_GUESTS_MS : MOST_MS);
    this.#rests.set(id, { ...blocked, ms, until: now + ms });
  }

  /** Ends the rests that `commit` may have made needless. Room on the hosts goes to waiting replicas without a step. */
  follow(commit: Commit): void {
    if (this.#rests.size === 0) return;
    const all = SHARED.some((table) => changesTo(table, commit).length > 0);
    const projects = new Set([
      ...changesTo('projects', commit).map(({ id }) => id),
      ...changesTo('microvms', commit).flatMap(({ before }) => before?.row.project ?? []),
    ]);
    if (!all && projects.size === 0) return;
    for (const rest of this.#rests.values()) if (all || projects.has(rest.project)) rest.until = 0;
  }
}
