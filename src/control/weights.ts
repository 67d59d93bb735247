import type { State } from '../raft-view/state.js';
import type { Model } from '../resources/model.js';
import type { PinnedWeights, WeightSet } from '../resources/weights.js';
import type { Policy } from './commands.js';

/** Every source of the model, of its profiles and of its custom nodes, once. One that `old` has keeps its files. Throws to refuse. */
export function pinWeights(
  _state: State,
  model: Pick<Model, 'project' | 'name' | 'spec'>,
  _old: readonly PinnedWeights[],
  _policy: Policy,
): PinnedWeights[] {
  return (model.spec.weights ?? []).map((source) => ({ source, files: [] })); // PLACEHOLDER
}

/** Undefined if there is nothing to fetch. Throws if two different files have one path. */
export function weightSetOf(_weights: readonly PinnedWeights[]): WeightSet | undefined {
  return undefined; // PLACEHOLDER
}

/** The file or folder in a replica that stands for one source. */
export function guestPathOf(_weights: PinnedWeights): string {
  return '/weights'; // PLACEHOLDER
}
