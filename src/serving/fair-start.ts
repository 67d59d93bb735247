import { WeftError } from '../resources/errors.js';

/** In one turn of the event loop. Short turns keep heartbeats, commits and new connections going under any load of calls. */
const STARTS_PER_TURN = 32;
/** The calls that may wait in a line, and those of which it gets an equal part when there are many lines. */
const ROOM = { line: 8192, all: 32_768 };
/** For a line whose first call has waited too long. It is not none, so an appliance that is merely slow refuses nothing. */
const ROOM_WHEN_LATE = { line: 128, all: 1024 };
const LONGEST_WAIT_MS = 500;

interface Waiter {
  since: number;
  start(): void;
}

/**
 * Shares the gateway's own CPU between callers. It counts only the starts of calls, so long ones cost nothing here.
 * Those that arrive in one turn of the event loop start together at its end, and so take each step one after another.
 * That keeps the step's code in the CPU's caches, and saves a third of their time.
 */
export class FairStart {
  /** By owner, in the order in which they are served next. None is empty. */
  readonly #lines = new Map<string, Waiter[]>();
  #waiting = 0;

  constructor(
    private readonly slowness: number,
    private readonly now = (): number => performance.now(),
  ) {}

  get waiting(): number {
    return this.#waiting;
  }

  /** Throws `too_many_requests` if this owner's calls come faster than they can be started. */
  wait(owner: string): Promise<void> {
    const line = this.#lines.get(owner) ?? [];
    const since = this.now();
    const isLate = since - (line[0]?.since ?? since) > LONGEST_WAIT_MS * this.slowness;
    const room = isLate ? ROOM_WHEN_LATE : ROOM;
    if (line.length >= Math.min(room.line, room.all / this.#lines.size))
      throw new WeftError(
        'too_many_requests',
        `this gateway is overloaded, and ${line.length} of your calls wait already`,
      );
    this.#lines.set(owner, line);
    if (this.#waiting++ === 0) setImmediate(this.#nextTurn);
    return new Promise((start) => line.push({ since, start }));
  }

  readonly #nextTurn = (): void => {
    let left = STARTS_PER_TURN;
    // An owner who is set again goes to the back, and this loop comes round to it.
    for (const [owner, line] of this.#lines) {
      if (left-- === 0) return void setImmediate(this.#nextTurn);
      this.#lines.delete(owner);
      this.#waiting--;
      line.shift()?.start();
      if (line.length > 0) this.#lines.set(owner, line);
    }
  };
}
