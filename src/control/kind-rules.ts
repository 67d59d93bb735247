import type { State } from '../raft-view/state.js';
import { invalidField, listSome, quote, WeftError } from '../resources/errors.js';
import { kinds, type Plural } from '../resources/kinds.js';
import { builtInImages } from '../resources/microvm.js';
import { recordId, type StoredMicroVm, type Tables } from '../resources/stored.js';
import { namesUser } from './grants.js';
import { advance, withNewSpec } from './lifecycle.js';
import { type Incoming, revise } from './revise.js';
import { decide } from './scheduling.js';

/** What is special about writing one kind. */
interface KindRules<Row> {
  /** The row that a PUT stores. Throws to refuse. */
  admit(state: State, incoming: Incoming, old: Row | undefined): Row;
  /** What uses the row, and so forbids deleting it. */
  usedBy(state: State, row: Row): string[];
  /** What stays listed after a DELETE until the work is done. Undefined if the row can go at once. */
  beginDelete?(state: State, row: Row): Row | undefined;
}

function microVmsBy(index: 'project' | 'flavor' | 'host'): (state: State, row: { name: string }) => string[] {
  return (state, { name }) => state.find('microvms', index, name).map(({ id }) => `microvm ${id}`);
}

function admitMicroVm(state: State, incoming: Incoming, old: StoredMicroVm | undefined): StoredMicroVm {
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
  const decision = decide(state, vm);
  if (decision.host === undefined && decision.never) {
    const message = `cannot place ${quote(vm.name)} (flavor ${flavorName}): ${decision.reason}`;
    throw new WeftError('unplaceable', message, [{ field: 'spec.flavor', message: decision.reason }]);
  }
  return advance(state, old ? withNewSpec(vm, old.spec) : vm);
}

export const kindRules: { [P in Plural]: KindRules<Tables[P]> } = {
  projects: {
    admit: (_state, incoming, old) => revise(kinds.projects, incoming, old),
    usedBy: microVmsBy('project'),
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
      const host = revise(kinds.hosts, incoming, old);
      const guests = old && host.spec.az !== old.spec.az ? microVmsBy('host')(state, old) : [];
      if (guests.length > 0)
        throw new WeftError('in_use', `the AZ of host ${host.name} cannot change while it holds ${listSome(guests)}`);
      return { ...host, status: { phase: 'Pending', ...host.status } };
    },
    usedBy: microVmsBy('host'),
  },
  microvms: {
    admit: admitMicroVm,
    usedBy: () => [],
    beginDelete: (state, vm) =>
      vm.internal.claim && advance(state, { ...vm, internal: { ...vm.internal, goal: 'delete' } }),
  },
};
