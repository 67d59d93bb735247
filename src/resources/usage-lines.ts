import { type ByGpuType, type UsageLine, usageCounts } from './stored-usage.js';

export const HOUR_MS = 3_600_000;

/** Stands for the tags, keys or models that found no room. No name can look like it. */
export const OTHER = '(other)';

/** The size of a period up to which a new line keeps its tags, its key and its model. */
export type Room = Record<'tags' | 'key' | 'model', number>;

export const usualRoom: Room = { tags: 24 * 1024, key: 64 * 1024, model: 80 * 1024 };

/** About what the JSON of a line takes beside its names. */
const COUNTS_BYTES = 128;

export function addByType(sum: ByGpuType, more: ByGpuType, times = 1): ByGpuType {
  const types = new Map(sum);
  for (const [type, amount] of more) types.set(type, (types.get(type) ?? 0) + amount * times);
  return [...types];
}

export function addCounts(sum: UsageLine, line: UsageLine): void {
  for (const name of usageCounts) {
    const more = line[name];
    if (more) sum[name] = (sum[name] ?? 0) + more;
  }
  if (line.gpuMs?.length) sum.gpuMs = addByType(sum.gpuMs ?? [], line.gpuMs);
}

function idOf({ key = '', model, pool = '', tags }: UsageLine): string {
  return `${key}\n${model}\n${pool}\n${tags?.join('\n') ?? ''}`;
}

/** The sums of one project in one period. When it is full, new lines lose detail, but never a count. */
export class UsageLines {
  readonly #lines = new Map<string, UsageLine>();
  #bytes = 0;

  constructor(
    stored: readonly UsageLine[] = [],
    private readonly room = usualRoom,
  ) {
    for (const line of stored) this.#insert(idOf(line), { ...line });
  }

  get all(): UsageLine[] {
    return [...this.#lines.values()];
  }

  add(line: UsageLine): void {
    addCounts(this.#lines.get(idOf(line)) ?? this.#placeFor(line), line);
  }

  #placeFor({ key, model, pool, tags }: UsageLine): UsageLine {
    const someTags = tags?.length ? [OTHER] : undefined;
    const someKey = key && OTHER;
    const choices: [UsageLine, number][] = [
      [{ key, model, pool, tags: someTags && tags }, this.room.tags],
      [{ key, model, pool, tags: someTags }, this.room.key],
      [{ key: someKey, model, pool, tags: someTags }, this.room.model],
    ];
    for (const [line, room] of choices) {
      const id = idOf(line);
      const found = this.#lines.get(id);
      if (found) return found;
      if (this.#bytes + id.length + COUNTS_BYTES <= room) return this.#insert(id, line);
    }
    const last = { key: someKey, model: OTHER, tags: someTags };
    return this.#lines.get(idOf(last)) ?? this.#insert(idOf(last), last);
  }

  #insert(id: string, line: UsageLine): UsageLine {
    this.#lines.set(id, line);
    this.#bytes += id.length + COUNTS_BYTES;
    return line;
  }
}
