import { sizeOf } from '../placement/model.js';
import type { State } from '../raft-view/state.js';
import { invalidField, listSome, quote } from '../resources/errors.js';
import { parseSize } from '../resources/quantity.js';
import type { Fittings, Size, Tables } from '../resources/stored.js';

/** `field` is the one that names it. */
export function requireFlavor(state: State, name: string, field = 'spec.flavor'): Tables['flavors'] {
  const row = state.get('flavors', name)?.row;
  if (row) return row;
  const names = state.all('flavors').map(({ id }) => id);
  throw invalidField(field, `there is no flavor ${quote(name)}; the flavors are: ${listSome(names.sort(), 10)}`);
}

export function currentSize(state: State, flavor: string): Size & Fittings {
  const { spec, internal } = requireFlavor(state, flavor);
  return { ...sizeOf(spec), driver: internal.driver, shmBytes: spec.shm ? parseSize(spec.shm) : undefined };
}
