/** The position of the first of `ids` that sorts after `id`. */
export function positionAfter(ids: readonly string[], id: string): number {
  let low = 0;
  for (let high = ids.length; low < high; ) {
    const middle = (low + high) >> 1;
    if ((ids[middle] ?? '') <= id) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** A table's ids in order. Changes are merged in when it is next read, so neither a write nor a list sorts them all. */
export class SortedIds {
  #ids: readonly string[];
  /** Those that have come or gone. One that has done both is not here, so this holds at most the old and the new ids. */
  readonly #flipped = new Set<string>();

  constructor(ids: Iterable<string>) {
    this.#ids = [...ids].sort();
  }

  /** Notes that `id` was added or removed. */
  flip(id: string): void {
    if (!this.#flipped.delete(id)) this.#flipped.add(id);
  }

  read(): readonly string[] {
    if (this.#flipped.size === 0) return this.#ids;
    const old = this.#ids;
    const merged: string[] = [];
    let copied = 0;
    const copyUpTo = (end: number): void => {
      while (copied < end) merged.push(old[copied++] ?? '');
    };
    for (const id of [...this.#flipped].sort()) {
      copyUpTo(positionAfter(old, id));
      if (merged.at(-1) === id) merged.pop();
      else merged.push(id);
    }
    copyUpTo(old.length);
    this.#flipped.clear();
    this.#ids = merged;
    return merged;
  }
}
