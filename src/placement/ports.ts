import type { Launch } from '../resources/guest.js';

type PortMap = Launch['ports'];

/**
 * A host port for each of `wanted`. Ports in `held` stay as they are, and new ones are looked for from a place that
 * `seed` picks, so that a port just freed is unlikely to go straight to another tenant. The range must have room.
 */
export function assignPorts(
  wanted: readonly number[],
  held: PortMap,
  taken: ReadonlySet<number>,
  range: { from: number; to: number },
  seed: number,
): PortMap {
  const count = range.to - range.from + 1;
  const kept = new Map(held.filter(({ guest }) => wanted.includes(guest)).map(({ guest, host }) => [guest, host]));
  const used = new Set(kept.values());
  let step = 0;
  const nextFree = (): number => {
    while (step < count) {
      const port = range.from + ((seed + step++) % count);
      if (!taken.has(port) && !used.has(port)) return port;
    }
    throw new RangeError('the range of published ports is full');
  };
  return wanted.map((guest) => ({ guest, host: kept.get(guest) ?? nextFree() }));
}
