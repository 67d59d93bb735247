import { apiKeyKind } from './api-key.js';
import { flavorKind } from './flavor.js';
import { functionKind } from './function.js';
import { holdKind } from './hold.js';
import { hostKind } from './host.js';
import { imageKind } from './image.js';
import { microVmKind } from './microvm.js';
import { modelKind } from './model.js';
import { peerKind } from './peer.js';
import { powerBudgetKind } from './power-budget.js';
import { projectKind } from './project.js';
import { registryKind } from './registry.js';
import { ruleKind } from './rule.js';
import { secretKind } from './secret.js';
import { taskKind } from './task.js';
import { userKind } from './user.js';
import { volumeKind } from './volume.js';

/** Every kind, by its plural, each after those that it may depend on. */
export const kinds = {
  projects: projectKind,
  users: userKind,
  registries: registryKind,
  images: imageKind,
  flavors: flavorKind,
  hosts: hostKind,
  holds: holdKind,
  'power-budgets': powerBudgetKind,
  rules: ruleKind,
  secrets: secretKind,
  volumes: volumeKind,
  'api-keys': apiKeyKind,
  functions: functionKind,
  tasks: taskKind,
  peers: peerKind,
  models: modelKind,
  microvms: microVmKind,
};

export type Kinds = typeof kinds;
export type Plural = keyof Kinds;

export function pluralOf(kind: Kinds[Plural]['name']): Plural {
  const found = Object.values(kinds).find(({ name }) => name === kind);
  if (!found) throw new RangeError(`there is no kind ${kind}`);
  return found.plural;
}
