// The secrets and registries that lookups go by. Records of the same request come before those that are stored.
import { valuesOf } from '../control/secrets.js';
import type { State } from '../raft-view/state.js';
import type { Manifest } from '../resources/manifest.js';
import type { Registry } from '../resources/registry.js';
import type { Keyring } from '../runtime/secrets.js';

export function secretFor(
  records: readonly Manifest[],
  state: State,
  keyring: Keyring,
  { project, name }: { project: string | undefined; name: string },
): Record<string, string> | undefined {
  const given = records
    .filter((each) => each.kind === 'Secret')
    .find((each) => each.project === project && each.name === name);
  return given?.spec.data ?? valuesOf(state, keyring, project, name);
}

export function registryFor(records: readonly Manifest[], state: State, host: string): Registry['spec'] | undefined {
  const given = records.filter((each) => each.kind === 'Registry').find(({ spec }) => spec.host === host);
  return (given ?? state.find('registries', 'host', host)[0]?.row)?.spec;
}
