import { isDeepStrictEqual } from 'node:util';
import { domainOf } from '../placement/fleet.js';
import { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import { listSome, WeftError } from '../resources/errors.js';
import { kinds, type Plural } from '../resources/kinds.js';
import { constraintOf, type Level } from '../resources/rule.js';
import { recordId, type Tables } from '../resources/stored.js';
import { apiKeyRules } from './api-keys.js';
import { holdRules, powerBudgetRules } from './areas.js';
import type { Policy } from './commands.js';
import { functionRules } from './functions.js';
import { namesUser } from './grants.js';
import { hostRules } from './hosts.js';
import { admitFlavor, admitImage, admitRegistry, usersOfImage } from './images.js';
import { microVmRules } from './microvm-admission.js';
import { modelRules } from './models.js';
import { peerRules, remoteUsersOf } from './remote-models.js';
import { type Incoming, type KindRules, revise } from './revise.js';
import { openScheduler, waitingGroups } from './scheduling.js';
import { admitSecret, usersOfSecret } from './secrets.js';
import { unplaceable, whyNever } from './starting.js';
import { taskRules } from './tasks.js';
import { usersOf } from './templates.js';
import { admitVolume } from './volume-admission.js';
import { claimOfVolume, usersOfVolume } from './volumes.js';

/** A project's own admin may leave the quota out, or repeat it. */
function admitProject(
  _state: State,
  incoming: Incoming,
  old: Tables['projects'] | undefined,
  { identity }: Policy,
): Tables['projects'] {
  const project = revise(kinds.projects, incoming, old);
  const quota = old?.spec.quota;
  if (identity.admin || isDeepStrictEqual(project.spec.quota, quota)) return project;
  if (project.spec.quota) throw new WeftError('forbidden', 'spec.quota: only a cluster admin may change a quota');
  return revise(kinds.projects, { ...incoming, spec: { ...project.spec, quota } }, old);
}

/** A rule never moves a microVM, so a hard one must already hold for those that are placed. */
function admitRule(state: State, incoming: Incoming, old: Tables['rules'] | undefined): Tables['rules'] {
  const rule = revise(kinds.rules, incoming, old);
  if (rule.spec.preferred || rule.generation === old?.generation) return rule;
  const members = state.find('microvms', 'rule', recordId(rule));
  const changed = new Draft(state);
  changed.put('rules', recordId(rule), rule);
  for (const vms of waitingGroups(state).filter(
    ([vm]) => vm?.project === rule.project && vm?.spec.rule === rule.name,
  )) {
    const never = vms.length > 1 && whyNever(openScheduler(state), changed, vms);
    if (never) throw unplaceable(vms, never);
  }
  const hosts = members.flatMap(({ row }) => state.get('hosts', row.internal.claim?.host ?? '')?.row ?? []);
  const domains = (level: Level): number =>
    new Set(hosts.map(({ name, spec }) => domainOf({ info: { name, az: spec.az, rack: spec.rack } }, level))).size;
  const { same, different } = constraintOf(rule.spec);
  if ((same && domains(same) > 1) || (different && domains(different) < hosts.length)) {
    throw new WeftError(
      'conflict',
      `the microVMs under rule ${rule.name} are placed in a way that this would forbid: ${listSome(members.map(({ id }) => id))}`,
    );
  }
  return rule;
}

/** Workloads first, since they hold on to the rest. */
const projectKinds = Object.values(kinds)
  .filter(({ inProject }) => inProject)
  .reverse();

export const kindRules: { [P in Plural]: KindRules<Tables[P]> } = {
  projects: {
    admit: admitProject,
    usedBy: (state, project) => [
      ...projectKinds.flatMap(({ plural, noun }) =>
        state.find(plural, 'project', project.name).map(({ id }) => `${noun} ${id}`),
      ),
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
    admit: admitFlavor,
    usedBy: (state, { name }) => usersOf(state, undefined, ({ flavor }) => flavor === name),
  },
  hosts: hostRules,
  holds: holdRules,
  'power-budgets': powerBudgetRules,
  rules: {
    admit: admitRule,
    usedBy: (state, rule) => state.find('microvms', 'rule', recordId(rule)).map(({ id }) => `microvm ${id}`),
  },
  registries: { admit: admitRegistry, usedBy: () => [] },
  images: { admit: admitImage, usedBy: usersOfImage },
  secrets: {
    admit: admitSecret,
    usedBy: (state, secret) => [...usersOfSecret(state, secret), ...remoteUsersOf(state, secret)],
  },
  volumes: {
    admit: admitVolume,
    usedBy: usersOfVolume,
    beginDelete: (draft, volume) => {
      if (volume.status.phase === 'Placed')
        draft.put('remnants', volume.internal.uid, { ...claimOfVolume(volume), volume: true });
      return undefined;
    },
  },
  'api-keys': apiKeyRules,
  functions: functionRules,
  tasks: taskRules,
  peers: peerRules,
  models: modelRules,
  microvms: microVmRules,
};
