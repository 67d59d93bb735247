import { Draft } from '../raft-view/draft.js';
import { invalidField, WeftError } from '../resources/errors.js';
import { formatSize, parseSize } from '../resources/quantity.js';
import { recordId, type Tables } from '../resources/stored.js';
import { volumeKind } from '../resources/volume.js';
import { checkQuota } from './quotas.js';
import { type Incoming, revise } from './revise.js';
import { openScheduler } from './scheduling.js';

/** A volume may grow, within its quota and its host's room. Its guest sees that at its next start. */
export function admitVolume(draft: Draft, incoming: Incoming, old: Tables['volumes'] | undefined): Tables['volumes'] {
  const common = revise(volumeKind, incoming, old);
  const volume: Tables['volumes'] = { ...common, status: { phase: 'Unplaced', ...common.status } };
  const growth = parseSize(volume.spec.size) - parseSize(old?.spec.size ?? '0B');
  const { host } = volume.status;
  if (host && growth < 0)
    throw invalidField('spec.size', `a volume that has been used cannot shrink, and this one has ${old?.spec.size}`);
  if (host && growth > 0) {
    const room = Math.max(0, openScheduler(draft).fleet.site(host)?.room.scratchBytes ?? 0);
    if (room < growth)
      throw new WeftError(
        'unplaceable',
        `volume ${volume.name} cannot grow by ${formatSize(growth)}: its host ${host} has ${formatSize(room)} free`,
      );
  }
  const after = new Draft(draft);
  after.put('volumes', recordId(volume), volume);
  checkQuota(draft, after, volume.project ?? '');
  return volume;
}
