// What each project uses of its quota.

import { add, addTo, type Tally } from '../placement/quota.js';
import { derived, type Follower, rowsOf } from '../raft-view/derived.js';
import type { Change } from '../raft-view/history.js';
import type { State } from '../raft-view/state.js';
import { parseSize } from '../resources/quantity.js';
import type { StoredMicroVm, Tables } from '../resources/stored.js';

class Account {
  readonly tally: Tally = new Map();
  /** How many microVMs use each set of weights. */
  readonly #users: Tally = new Map();

  /** A microVM counts from its admission, while it waits too, until its host confirms that it has stopped. */
  countMicroVm({ internal: { goal, size, claim, owner } }: StoredMicroVm, sign: 1 | -1): void {
    const launch = claim?.instance?.launch;
    const sizes = goal === 'run' ? [size] : [];
    if (launch)
      sizes.push({
        ...size,
        vcpu: launch.vcpu,
        ramBytes: launch.ramBytes,
        gpu: launch.gpus.length,
        gpuType: launch.gpuType,
      });
    addTo(this.tally, sizes, sign);
    const weights = launch?.weights ?? (goal === 'run' ? owner?.launch.weights : undefined);
    if (!weights) return;
    const set = `${weights.id} ${weights.bytes}`;
    const wasUsed = this.#users.has(set);
    add(this.#users, set, sign);
    if (wasUsed !== this.#users.has(set)) add(this.tally, 'weights', sign * weights.bytes);
  }

  countVolume({ spec }: Tables['volumes'], sign: 1 | -1): void {
    add(this.tally, 'volumes', sign);
    add(this.tally, 'storage', sign * parseSize(spec.size));
  }

  /** A sum that was rounded would stay wrong after its parts are taken off. */
  get isExact(): boolean {
    for (const sum of this.tally.values()) if (!Number.isSafeInteger(sum)) return false;
    return true;
  }
}

class Accounts implements Follower {
  /** Only of the projects that exist and have been asked about. */
  readonly #accounts = new Map<string | undefined, Account>();

  follow(change: Change): void {
    if (change.table === 'projects' && !change.after) this.#accounts.delete(change.id);
    const [oldVm, vm] = rowsOf('microvms', change) ?? [];
    if (oldVm) this.#exact(oldVm.project)?.countMicroVm(oldVm, -1);
    if (vm) this.#exact(vm.project)?.countMicroVm(vm, 1);
    const [oldVolume, volume] = rowsOf('volumes', change) ?? [];
    if (oldVolume) this.#exact(oldVolume.project)?.countVolume(oldVolume, -1);
    if (volume) this.#exact(volume.project)?.countVolume(volume, 1);
  }

  of(state: State, project: string): Account {
    const known = this.#accounts.get(project);
    if (known) return known;
    const account = new Account();
    for (const { row } of state.find('microvms', 'project', project)) account.countMicroVm(row, 1);
    for (const { row } of state.find('volumes', 'project', project)) account.countVolume(row, 1);
    if (state.get('projects', project)) this.#accounts.set(project, account);
    return account;
  }

  #exact(project: string | undefined): Account | undefined {
    if (!this.#accounts.get(project)?.isExact) this.#accounts.delete(project);
    return this.#accounts.get(project);
  }
}

const accountsOf = derived(() => new Accounts());

export function tallyOf(state: State, project: string): Tally {
  return new Map(accountsOf(state).of(state, project).tally);
}
