// Guests that a host holds and no microVM names. They are remnants that are kept until an operator discards them.

import type { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import { WeftError } from '../resources/errors.js';
import { type GuestReport, hasEnded } from '../resources/guest.js';
import type { StrayGuest } from '../resources/messages.js';
import { formatSize } from '../resources/quantity.js';
import { recordId, type StoredMicroVm } from '../resources/stored.js';

export function straysOn(state: State, host: string): StrayGuest[] {
  return state
    .find('remnants', 'host', host)
    .sort((a, b) => a.id.localeCompare(b.id))
    .flatMap(({ id, row: { stray, instance, scratchBytes, ports } }) => {
      if (!stray) return [];
      const { project, name, phase = 'booting' } = stray;
      const { vcpu = 0, ramBytes = 0, gpus = [], volumes = [] } = instance?.launch ?? {};
      return {
        id,
        project,
        name,
        running: instance !== undefined && !instance.leaseMs && !hasEnded({ phase }),
        vcpu,
        ram: formatSize(ramBytes),
        scratch: formatSize(scratchBytes),
        gpus,
        ports: ports.map((port) => port.host),
        volumes: stray.volumes ?? volumes.map(({ uid }) => uid),
      };
    });
}

/** It stays charged, as any remnant does, until the host has removed it. */
export function discardStray(draft: Draft, host: string, id: string): void {
  const remnant = draft.get('remnants', id)?.row;
  if (remnant?.host !== host || remnant.volume)
    throw new WeftError('not_found', `host ${host} has no stray ${id}: see "weft host strays ${host}"`);
  draft.put('remnants', id, { ...remnant, stray: undefined });
}

export function recordRemnant(draft: Draft, { uid, state: { phase } }: GuestReport): void {
  const remnant = draft.get('remnants', uid)?.row;
  if (remnant?.stray) draft.put('remnants', uid, { ...remnant, stray: { ...remnant.stray, phase } });
  else if (phase === 'removed') draft.delete('remnants', uid);
}

/** A stray of its name may be this very microVM, placed after the backup. Starting it would run it twice. */
export function whyNameIsBusy(state: State, vm: StoredMicroVm): string | undefined {
  const [stray] = state.find('remnants', 'namesake', recordId(vm));
  return (
    stray &&
    `host ${stray.row.host} has a stray guest of this name, and it waits until that is discarded: see "weft host strays ${stray.row.host}"`
  );
}
