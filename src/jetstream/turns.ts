/** Lets a few run at once. The scopes that wait take turns, so a long line of one does not hold up another. */
export class Turns {
  /** The first scope is the next. No line is empty. */
  readonly #lines = new Map<string, Set<() => void>>();

  constructor(private free: number) {}

  /** False if its turn did not come in time. Otherwise `give` is due. */
  async take(scope: string, timeoutMs: number): Promise<boolean> {
    if (this.free > 0) {
      this.free--;
      return true;
    }
    const line = this.#lines.get(scope) ?? new Set();
    return new Promise((resolve) => {
      const leave = (served: boolean): void => {
        clearTimeout(timer);
        line.delete(serve);
        if (line.size === 0) this.#lines.delete(scope);
        resolve(served);
      };
      const serve = (): void => leave(true);
      const timer = setTimeout(leave, timeoutMs, false);
      this.#lines.set(scope, line.add(serve));
    });
  }

  give(): void {
    const [next] = this.#lines;
    if (!next) {
      this.free++;
      return;
    }
    const [scope, line] = next;
    this.#lines.delete(scope);
    this.#lines.set(scope, line);
    const [serve] = line;
    serve?.();
  }
}
