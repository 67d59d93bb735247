import type { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import { invalidField, listSome, quote, WeftError } from '../resources/errors.js';
import { kinds, type Plural } from '../resources/kinds.js';
import { builtInImages } from '../resources/microvm.js';
import { recordId, type StoredMicroVm, type Tables } from '../resources/stored.js';
import { namesUser } from './grants.js';
import { advance, requirePlaceable, withNewSpec } from './lifecycle.js';
import { type Incoming, revise } from './revise.js';

/** The leader's settings that end up in records. */
export interface Policy {
  moveLeaseMs: number;
}

/** What is special about writing one kind. */
interface KindRules<Row> {
  /** The row that a PUT stores. Throws to refuse. */
  admit(draft: Draft, incoming: Incoming, old: Row | undefined, policy: Policy): Row;
  /** What uses the row, and so forbids deleting it. */
  usedBy(state: State, row: Row): string[];
  /** What stays listed after a DELETE until the work is done. Undefined if the row can go at once. */
  beginDelete?(draft: Draft, row: Row): Row | undefined;
  /** Whether it can be deleted by force while in use. */
  canForce?: true;
}

function microVmsBy(index: 'project' | 'flavor' | 'host'): (state: State, row: { name: string }) => string[] {
  return (state, { name }) => state.find('microvms', index, name).map(({ id }) => `microvm ${id}`);
}

function admitMicroVm(state: Draft, incoming: Incoming, old: StoredMicroVm | undefined, policy: Policy): StoredMicroVm {
  if (old?.internal.goal === 'delete') {
    throw new WeftError('conflict', `microvm ${recordId(old)} is being deleted: wait until it is gone`);
  }
  const common = revise(kinds.microvms, incoming, old);
  const vm: StoredMicroVm = {
    ...common,
    status: { phase: 'Pending', ...common.status },
    internal: { goal: 'run', ...common.internal },
  };
  if (vm.generation === old?.generation) return vm;

  vm.internal.leaseMs = vm.spec.onHostLoss === 'move' ? policy.moveLeaseMs : undefined;
  const { image, flavor: flavorName } = vm.spec;
  if (!builtInImages.includes(image)) {
    throw invalidField('spec.image', `there is no image ${quote(image)}; the images are: ${listSome(builtInImages)}`);
  }
  if (!state.get('flavors', flavorName)) {
    const names = state.all('flavors').map(({ id }) => id);
    throw invalidField(
      'spec.flavor',
      `there is no flavor ${quote(flavorName)}; the flavors are: ${listSome(names.sort(), 10)}`,
    );
  }
  requirePlaceable(state, vm);
  return advance(state, old ? withNewSpec(vm, old.spec) : vm);
}

export const kindRules: { [P in Plural]: KindRules<Tables[P]> } = {
  projects: {
    admit: (_state, incoming, old) => revise(kinds.projects, incoming, old),
    usedBy: (state, project) => [
      ...microVmsBy('project')(state, project),
      ...state.find('locks', 'project', project.name).map(({ id }) => `lock ${id}`),
    ],
  },
  users: {
    admit: (_state, incoming, old) => revise(kinds.users, incoming, old),
    usedBy: (state, { name, status }) =>
      state
        .all('projects')
        .filter(({ row }) => row.spec.members?.some(({ user }) => namesUser(user, { ...status, user: name })))
        .map(({ id }) => `project ${id}`),
  },
  flavors: {
    admit: (_state, incoming, old) => revise(kinds.flavors, incoming, old),
    usedBy: microVmsBy('flavor'),
  },
  hosts: {
    admit: (state, incoming, old) => {
      // A new machine under the old name would be handed the old one's microVMs.
      if (state.get('removedHosts', incoming.name))
        throw new WeftError(
          'conflict',
          `host ${incoming.name} is still being removed: try again when its leases have run out`,
        );
      const host = revise(kinds.hosts, incoming, old);
      const guests = old && host.spec.az !== old.spec.az ? microVmsBy('host')(state, old) : [];
      if (guests.length > 0)
        throw new WeftError('in_use', `the AZ of host ${host.name} cannot change while it holds ${listSome(guests)}`);
      return {
        ...host,
        status: {
          phase: 'Pending',
          ...host.status,
          draining: (host.spec.cordoned && old?.status.draining) || undefined,
        },
      };
    },
    usedBy: microVmsBy('host'),
    canForce: true,
    beginDelete: (draft, { name }) => {
      if (draft.find('microvms', 'host', name).length + draft.find('remnants', 'host', name).length > 0)
        draft.put('removedHosts', name, {});
      return undefined;
    },
  },
  microvms: {
    admit: admitMicroVm,
    usedBy: () => [],
    beginDelete: (state, vm) =>
      vm.internal.claim && advance(state, { ...vm, internal: { ...vm.internal, goal: 'delete' } }),
  },
};
