// Who may have a volume, and where. It has one writer or any number of readers.

import type { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import { invalidField, quote, WeftError } from '../resources/errors.js';
import type { Launch } from '../resources/guest.js';
import { parseSize } from '../resources/quantity.js';
import { type Claim, recordId, type StoredMicroVm, type Tables } from '../resources/stored.js';
import { modelsUsing } from './templates.js';

type Vm = StoredMicroVm;
type Volume = Tables['volumes'];

export function volumesOf(state: State, { project, spec }: Vm): Volume[] {
  return (spec.volumes ?? []).flatMap(({ name }) => state.get('volumes', `${project}/${name}`)?.row ?? []);
}

export function claimOfVolume({ internal, spec, status }: Volume): Claim {
  return { uid: internal.uid, host: status.host ?? '', scratchBytes: parseSize(spec.size), ports: [] };
}

export function mountsOf(state: State, { project, spec }: Vm): Launch['volumes'] {
  return (spec.volumes ?? []).flatMap(({ name, path, readOnly = false }) => {
    const volume = state.get('volumes', `${project}/${name}`)?.row;
    return volume
      ? [
          {
            uid: volume.internal.uid,
            bytes: parseSize(volume.spec.size),
            path,
            readOnly,
            used: volume.internal.used ?? false,
          },
        ]
      : [];
  });
}

function othersThatMount(state: State, { project = '', internal }: Vm | Volume): Vm[] {
  return state
    .find('microvms', 'mounting', project)
    .flatMap(({ row }) => (row.internal.uid === internal.uid ? [] : [row]));
}

/** Strays, and discarded ones that are not gone yet, with how each mounts `volume`. */
function straysThatMount(state: State, { status, internal }: Volume): { id: string; readOnly: boolean }[] {
  return state
    .find('remnants', 'host', status.host ?? '')
    .flatMap(({ id, row }) =>
      (row.instance?.launch.volumes ?? []).flatMap(({ uid, readOnly }) =>
        uid === internal.uid ? [{ id, readOnly }] : [],
      ),
    );
}

/** Throws unless `vm` could have its volumes if no other microVM did. */
export function checkVolumesFit(state: State, vm: Vm, willBeWritten: (volume: string) => boolean = () => false): void {
  let home = vm.internal.claim && { host: vm.internal.claim.host, of: 'its scratch disk' };
  for (const [index, { name, readOnly }] of (vm.spec.volumes ?? []).entries()) {
    const field = `spec.volumes[${index}]`;
    const volume = state.get('volumes', `${vm.project}/${name}`)?.row;
    if (!volume) throw invalidField(field, `there is no volume ${quote(name)} in project ${vm.project}`);
    if (vm.internal.goal !== 'run') continue;
    const { phase, host } = volume.status;
    if (phase === 'Lost') throw invalidField(field, `volume ${name} was lost with host ${host}`);
    if (readOnly && !host && !willBeWritten(name))
      throw invalidField(field, `volume ${name} is empty: no microVM has written to it yet`);
    if (host && home && host !== home.host)
      throw invalidField(field, `volume ${name} is on ${host}, but ${home.of} is on ${home.host}`);
    if (host) home ??= { host, of: `volume ${name}` };
  }
}

/** Throws unless `vm` can have its volumes, now or once another microVM has finished stopping. */
export function checkVolumes(state: State, vm: Vm): void {
  checkVolumesFit(state, vm);
  if (vm.internal.goal !== 'run') return;
  for (const { name, readOnly } of vm.spec.volumes ?? []) {
    const rival = othersThatMount(state, vm).find(
      ({ spec, internal }) =>
        internal.goal === 'run' && spec.volumes?.some((use) => use.name === name && !(readOnly && use.readOnly)),
    );
    if (rival)
      throw new WeftError(
        'in_use',
        `volume ${name} is in use by microvm ${rival.name}, and takes one writer or many readers: stop that one first`,
      );
  }
}

/** A volume is free only once the host has confirmed that the process which had it is gone. */
export function whyVolumesAreBusy(state: State, vm: Vm): string | undefined {
  const wanted = mountsOf(state, vm);
  if (wanted.length === 0) return undefined;
  const lost = volumesOf(state, vm).find(({ status }) => status.phase === 'Lost');
  if (lost) return `volume ${lost.name} was lost with its host`;
  for (const volume of volumesOf(state, vm)) {
    const onlyReads = wanted.every(({ uid, readOnly }) => readOnly || uid !== volume.internal.uid);
    if (straysThatMount(state, volume).some(({ readOnly }) => !(readOnly && onlyReads)))
      return `a stray guest has volume ${volume.name}: see "weft host strays ${volume.status.host}"`;
  }
  const holder = othersThatMount(state, vm).find(({ internal }) =>
    internal.claim?.instance?.launch.volumes.some((held) =>
      wanted.some(({ uid, readOnly }) => uid === held.uid && !(readOnly && held.readOnly)),
    ),
  );
  return holder && `it waits for microvm ${holder.name} to let go of a volume`;
}

/** Puts those of its volumes that have no host yet on `host`. */
export function placeVolumes(draft: Draft, vm: Vm, host: string): void {
  for (const volume of volumesOf(draft, vm).filter(({ status }) => !status.host))
    draft.put('volumes', recordId(volume), { ...volume, status: { ...volume.status, phase: 'Placed', host } });
}

/** Call once the current instance of `vm` has run. */
export function markVolumesUsed(draft: Draft, vm: Vm): void {
  const mounts = vm.internal.claim?.instance?.launch.volumes ?? [];
  if (mounts.every(({ used }) => used)) return;
  for (const { id, row } of draft.find('volumes', 'project', vm.project ?? ''))
    if (!row.internal.used && mounts.some(({ uid }) => uid === row.internal.uid))
      draft.put('volumes', id, { ...row, internal: { ...row.internal, used: true } });
}

export function usersOfVolume(state: State, volume: Volume): string[] {
  return othersThatMount(state, volume)
    .filter(
      ({ spec, internal }) =>
        spec.volumes?.some(({ name }) => name === volume.name) ||
        internal.claim?.instance?.launch.volumes.some(({ uid }) => uid === volume.internal.uid),
    )
    .map((vm) => `microvm ${recordId(vm)}`)
    .concat(straysThatMount(state, volume).map(({ id }) => `stray ${id}`))
    .concat(
      state
        .find('tasks', 'unfinished', volume.project ?? '')
        .filter(({ row }) => row.spec.volumes?.some(({ name }) => name === volume.name))
        .map(({ id }) => `task ${id}`),
    )
    .concat(modelsUsing(state, volume.project ?? '', (use) => use.volume === volume.name));
}
