// A project's quota and members.

import { WeftError } from '../../resources/errors.js';
import type { Role } from '../../resources/kind.js';
import { projectKind } from '../../resources/project.js';
import { type Globals, openContext } from '../context.js';
import { print, printRecord, printTable } from '../output.js';
import { given } from './spec-edits.js';

export async function setQuota(
  options: Globals &
    Partial<{
      vcpu: number;
      ram: string;
      microvms: number;
      volumes: number;
      storage: string;
      weights: string;
      gpu: Record<string, string>;
      clear: boolean;
    }>,
  name: string,
): Promise<void> {
  const { vcpu, ram, microvms, volumes, storage, weights, gpu, clear } = options;
  const counts = Object.entries(gpu ?? {}).map(([type, count]) => [type, /^\d+$/.test(count) ? Number(count) : count]);
  const { projects } = (await openContext(options)).client;
  await projects.update(name, ({ spec }) => {
    const old = clear ? {} : spec.quota;
    const quota = {
      ...old,
      ...given({
        vcpu,
        ram,
        microvms,
        volumes,
        storage,
        weights,
        gpus: gpu && { ...old?.gpus, ...Object.fromEntries(counts) },
      }),
    };
    return { spec: { ...spec, quota: Object.keys(quota).length > 0 ? quota : undefined } };
  });
  printRecord(options.output, projectKind, await projects.get(name));
}

/** With a role it grants, and without one it revokes. */
export async function setMember(
  options: Globals & { user?: string; group?: string; role?: Role },
  name: string,
): Promise<void> {
  const { user, group, role } = options;
  const project = await (await openContext(options)).client.projects.update(name, ({ spec }) => {
    const { members = [] } = spec;
    const others = members.filter((member) => member.user !== user || member.group !== group);
    if (!role && others.length === members.length)
      throw new WeftError('not_found', `${user ?? group} is not listed as a member of ${name}`);
    return { spec: { ...spec, members: role ? [...others, { user, group, role }] : others } };
  });
  const rows = (project.spec.members ?? []).map((member) => ({
    USER: member.user,
    GROUP: member.group,
    ROLE: member.role,
  }));
  print(options.output, project, () => printTable(rows));
}
