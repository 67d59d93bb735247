import { flavorKind } from './flavor.js';
import { hostKind } from './host.js';
import { microVmKind } from './microvm.js';
import { projectKind } from './project.js';
import { userKind } from './user.js';

/** Every kind, by its plural. */
export const kinds = {
  projects: projectKind,
  users: userKind,
  flavors: flavorKind,
  hosts: hostKind,
  microvms: microVmKind,
};

export type Kinds = typeof kinds;
export type Plural = keyof Kinds;
