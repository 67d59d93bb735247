import type { State } from '../raft-view/state.js';
import { WeftError } from '../resources/errors.js';
import type { StoredModel } from '../resources/stored-model.js';
import type { EngineLaunch, HostedProfile, Hosting } from './hosting.js';

/** One replica for all `members`, of which there is at least one. Throws if they cannot share it. */
export function environmentHosting(
  _state: State,
  _members: readonly { model: StoredModel; hosting: Hosting }[],
): Hosting {
  throw new WeftError('internal', 'PLACEHOLDER');
}

export function comfyUiLaunch(_profile: HostedProfile): EngineLaunch {
  throw new WeftError('internal', 'PLACEHOLDER');
}
