import { sizeOf } from '../placement/model.js';
import { howManyWithin, usageOf, whyOverQuota } from '../placement/quota.js';
import type { State } from '../raft-view/state.js';
import { WeftError } from '../resources/errors.js';
import type { Capacity } from '../resources/messages.js';
import type { Tables } from '../resources/stored.js';
import { openQueue } from './scheduling.js';
import { tallyOf } from './tallies.js';

/** Throws if going from `before` to `after` takes the project past its quota. */
export function checkQuota(before: State, after: State, project: string): void {
  const quota = after.get('projects', project)?.row.spec.quota;
  const why = quota && whyOverQuota(project, quota, tallyOf(before, project), tallyOf(after, project));
  if (why) throw new WeftError('quota_exceeded', why);
}

/** Use is worked out when a project is read. Storing it would make every write to a microVM a write to its project. */
export function withUsage(state: State, project: Tables['projects']): Tables['projects'] {
  return { ...project, status: { ...project.status, used: usageOf(tallyOf(state, project.name)) } };
}

export function capacityOf(state: State, project: Tables['projects']): Capacity {
  const { quota = {} } = project.spec;
  const used = tallyOf(state, project.name);
  const scheduler = openQueue(state, []);
  const flavors = state.all('flavors').map(({ id: name, row }) => {
    const size = sizeOf(row.spec);
    const onHosts = scheduler.howMany({ id: name, demand: { ...size, ports: 0 } });
    const inQuota = howManyWithin(quota, used, size);
    return { name, fits: Math.min(onHosts, inQuota ?? onHosts), onHosts, inQuota };
  });
  return { quota, used: usageOf(used), flavors: flavors.sort((a, b) => a.name.localeCompare(b.name)) };
}
