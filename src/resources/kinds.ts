import { flavorKind } from './flavor.js';
import { hostKind } from './host.js';
import { microVmKind } from './microvm.js';
import { projectKind } from './project.js';
import { ruleKind } from './rule.js';
import { userKind } from './user.js';

/** Every kind, by its plural, each after those that it may depend on. */
export const kinds = {
  projects: projectKind,
  users: userKind,
  flavors: flavorKind,
  hosts: hostKind,
  rules: ruleKind,
  microvms: microVmKind,
};

export type Kinds = typeof kinds;
export type Plural = keyof Kinds;

export function pluralOf(kind: Kinds[Plural]['name']): Plural {
  const found = Object.values(kinds).find(({ name }) => name === kind);
  if (!found) throw new RangeError(`there is no kind ${kind}`);
  return found.plural;
}
