import { type Problem, WeftError } from '../resources/errors.js';
import { Notifier } from '../runtime/waiting.js';

/** For all that one request has looked up. The client waits a little longer. */
export const LOOKUP_MS = 20_000;

export function noAnswerFrom(host: string): WeftError {
  return new WeftError('registry_unreachable', `${host} did not answer within ${LOOKUP_MS / 1000} s`);
}

/** Bounds the lookups that run at once, so that one project's slow ones do not hold up the others. */
export class LookupTurns {
  readonly #freed = new Notifier();
  readonly #busy: (string | undefined)[] = [];

  constructor(private readonly most: { all: number; project: number }) {}

  /** A refusal is a result too, so that a repeated request gets its first answer. It is `late` once `signal` has aborted. */
  async take<Found>(
    project: string | undefined,
    signal: AbortSignal,
    late: WeftError,
    work: () => Promise<Found>,
  ): Promise<Found | { problem: Problem }> {
    const takeTurn = (): boolean =>
      this.#busy.length < this.most.all &&
      this.#busy.filter((each) => each === project).length < this.most.project &&
      this.#busy.push(project) > 0;
    if (signal.aborted || !(await this.#freed.until(takeTurn, LOOKUP_MS, signal))) return { problem: late.toProblem() };
    try {
      return await work();
    } catch (error) {
      if (signal.aborted) return { problem: late.toProblem() };
      if (error instanceof WeftError) return { problem: error.toProblem() };
      throw error;
    } finally {
      this.#busy.splice(this.#busy.indexOf(project), 1);
      this.#freed.notify();
    }
  }
}
