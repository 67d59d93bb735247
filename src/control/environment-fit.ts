// What a ComfyUI replica is still good for once its environment has changed.

import type { State } from '../raft-view/state.js';
import type { StoredModel } from '../resources/stored-model.js';
import { guestsOf, type PoolGuest, type PoolVersion } from '../resources/stored-pool.js';
import type { WeightFile } from '../resources/weights.js';
import { hasAllOf } from './comfyui.js';
import { hostingOf } from './hosting.js';
import { withLabels } from './pool-versions.js';

const fileKey = ({ path, checksum }: WeightFile): string => `${checksum} ${path}`;
const volumeKey = (name: string): string => `volume ${name}`;

function contentsOf({ weightSets }: PoolVersion, { weights, template }: PoolGuest): Set<string> {
  const files = weightSets?.find(({ id }) => id === weights?.id)?.files ?? [];
  return new Set([...files.map(fileKey), ...(template.volumes ?? []).map(({ name }) => volumeKey(name))]);
}

function isLargeEnough(state: State, { template }: PoolGuest, flavor: string): boolean {
  const [own, needed] = [template.flavor, flavor].map((name) => state.get('flavors', name)?.row.spec);
  return own !== undefined && needed !== undefined && hasAllOf(own, needed);
}

/** Labels each guest with those of `models` that it can serve as they are now, since calls are filled in from their latest specs. */
export function withMembers(state: State, version: PoolVersion, models: readonly StoredModel[]): PoolVersion {
  return withLabels(version, (guest) => {
    const { profile } = guest;
    if (!profile?.members) return profile;
    const contents = contentsOf(version, guest);
    const isServed = (model: StoredModel): boolean =>
      hostingOf(model).profiles.some(
        ({ profile: { flavor }, weights }) =>
          (profile.members?.includes(model.name) || isLargeEnough(state, guest, flavor)) &&
          weights.every(({ source: { volume }, files }) =>
            (volume ? [volumeKey(volume)] : files.map(fileKey)).every((key) => contents.has(key)),
          ),
      );
    return { ...profile, members: models.flatMap((model) => (isServed(model) ? model.name : [])).sort() };
  });
}

/** If each guest of `to` is that of `from` with no more files, volumes or size: its hash, by the hash that it had. */
export function narrowing(state: State, from: PoolVersion, to: PoolVersion): Map<string, string> | undefined {
  const olds = guestsOf(from);
  const pairs = guestsOf(to).flatMap((guest, index) => {
    const old = olds[index];
    if (!old?.setup || old.setup !== guest.setup || !isLargeEnough(state, old, guest.template.flavor)) return [];
    const contents = contentsOf(from, old);
    return [...contentsOf(to, guest)].every((key) => contents.has(key)) ? [[old.guest, guest.guest] as const] : [];
  });
  return pairs.length === guestsOf(to).length ? new Map(pairs) : undefined;
}
