// A host's images and weights, as an admin lists and removes them.

import type { Cached } from '../oci/image-cache.js';
import { WeftError } from '../resources/errors.js';
import type { EvictRequest, HostCacheItem } from '../rpc/fleet-contract.js';
import { sha256 } from '../runtime/secrets.js';

export type Caches = Record<HostCacheItem['kind'], { list(): (Cached & { projectUid?: string })[] }>;

/** The largest first. */
export function cacheItems(caches: Caches): (HostCacheItem & Pick<Cached, 'remove'>)[] {
  return (['image', 'weights'] as const)
    .flatMap((kind) =>
      caches[kind].list().map(({ key, name, usedAtMs, ...rest }) => ({
        ...rest,
        id: sha256(key).slice(0, 12),
        kind,
        name: name.slice(0, 1000),
        usedAt: new Date(usedAtMs).toISOString(),
      })),
    )
    .sort((a, b) => b.bytes - a.bytes);
}

/** Nothing waits between the look and the removals, so no guest can come to need one in between. */
export async function evict(caches: Caches, { ids, unused }: EvictRequest): Promise<HostCacheItem[]> {
  const chosen = cacheItems(caches).filter(({ id, inUse }) => (unused ? !inUse : ids.includes(id)));
  const absent = ids.find((wanted) => !chosen.some(({ id }) => id === wanted));
  const busy = chosen.find(({ inUse }) => inUse);
  if (absent) throw new WeftError('not_found', `the host's cache has no ${absent}; nothing was removed`);
  if (busy) throw new WeftError('in_use', `${busy.id} (${busy.name}) is in use; nothing was removed`);
  await Promise.all(chosen.map(({ remove }) => remove()));
  return chosen;
}
