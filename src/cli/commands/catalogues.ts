// The commands that write one record from flags.

import type { Collection } from '../../client/collection.js';
import { codeOf, invalidField, WeftError } from '../../resources/errors.js';
import type { Hold } from '../../resources/hold.js';
import type { Kind, PutBody, RecordOf, Role } from '../../resources/kind.js';
import { kinds } from '../../resources/kinds.js';
import type { PowerBudget } from '../../resources/power-budget.js';
import { parseDuration } from '../../resources/quantity.js';
import { validate } from '../../resources/validation.js';
import { readRequired } from '../../runtime/files.js';
import { type Globals, openContext } from '../context.js';
import { print, printRecord, printTable } from '../output.js';
import { tell } from '../terminal.js';

type SetOptions<Fields> = Globals & Partial<Fields> & { label?: Record<string, string> };

/** Creates the record, or changes only the fields that were given. */
async function set<K extends Kind>(
  kind: K,
  collection: Collection<K>,
  name: string,
  options: SetOptions<object>,
  fields: object,
): Promise<RecordOf<K>> {
  const body = (old?: RecordOf<K>): PutBody<K> => {
    const spec = { ...Object(old?.spec), ...fields };
    validate(kind.spec, spec, `${kind.noun} ${name}`);
    return { spec, labels: { ...old?.labels, ...options.label } };
  };
  const record = await collection.update(name, body).catch((error) => {
    if (codeOf(error) !== 'not_found') throw error;
    return collection.put(name, body(), { createOnly: true });
  });
  printRecord(options.output, kind, record);
  return record;
}

function given(fields: object): object {
  return Object.fromEntries(Object.entries(fields).filter(([, value]) => value !== undefined));
}

export async function setFlavor(
  options: SetOptions<{
    vcpu: number;
    ram: string;
    scratch: string;
    gpu: number;
    gpuType: string;
    shm: string;
    driverImage: string;
    watts: number;
  }>,
  name: string,
): Promise<void> {
  const { vcpu, ram, scratch, gpu, gpuType, shm, driverImage, watts } = options;
  const fields = {
    ...(gpu === 0 && { gpuType: undefined }),
    ...given({ vcpu, ram, scratch, gpu, gpuType, shm, driverImage, watts }),
    ...(driverImage === '' && { driverImage: undefined }),
  };
  await set(kinds.flavors, (await openContext(options)).client.flavors, name, options, fields);
}

export async function setProject(options: SetOptions<object>, name: string): Promise<void> {
  await set(kinds.projects, (await openContext(options)).client.projects, name, options, {});
}

export async function setHost(options: SetOptions<{ az: string; rack: string }>, name: string): Promise<void> {
  await set(
    kinds.hosts,
    (await openContext(options)).client.hosts,
    name,
    options,
    given({ az: options.az, rack: options.rack }),
  );
}

/** An entry of `changes` with no value is removed. */
function edited(old: Record<string, string>, changes: Record<string, string | undefined>): Record<string, string> {
  return Object.fromEntries(
    Object.entries({ ...old, ...changes }).flatMap(([key, value]) => (value === undefined ? [] : [[key, value]])),
  );
}

export async function labelHost(
  options: Globals,
  name: string,
  changes: Record<string, string | undefined>,
): Promise<void> {
  const { hosts } = (await openContext(options)).client;
  const host = await hosts.update(name, ({ spec, labels }) => ({ spec, labels: edited(labels, changes) }));
  print(options.output, host, () => printTable(Object.entries(host.labels).map(([KEY, VALUE]) => ({ KEY, VALUE }))));
}

export async function setEngineBuilds(
  options: Globals,
  name: string,
  changes: Record<string, string | undefined> = {},
): Promise<void> {
  const { hosts } = (await openContext(options)).client;
  const host =
    Object.keys(changes).length === 0
      ? await hosts.get(name)
      : await hosts.update(name, ({ spec }) => {
          const builds = edited(spec.engineBuilds ?? {}, changes);
          return { spec: { ...spec, engineBuilds: Object.keys(builds).length > 0 ? builds : undefined } };
        });
  const rows = Object.entries(host.spec.engineBuilds ?? {}).map(([ENGINE, IMAGE]) => ({ ENGINE, IMAGE }));
  print(options.output, host, () => (rows.length > 0 ? printTable(rows) : tell(`${name} has no engine builds.`)));
}

export async function setHold(options: SetOptions<Hold['spec'] & { for: string }>, name: string): Promise<void> {
  const { az, rack, host, reason } = options;
  const until = options.for ? new Date(Date.now() + parseDuration(options.for)).toISOString() : options.until;
  if (until && Date.parse(until) <= Date.now()) throw invalidField('--until', 'has passed');
  await set(kinds.holds, (await openContext(options)).client.holds, name, options, { az, rack, host, reason, until });
}

export async function setPowerBudget(options: SetOptions<PowerBudget['spec']>, name: string): Promise<void> {
  const { az, rack, watts } = options;
  const { powerBudgets } = (await openContext(options)).client;
  const { spec } = await set(kinds['power-budgets'], powerBudgets, name, options, given({ az, rack, watts }));
  const { usedWatts = 0 } = (await powerBudgets.get(name)).status;
  if (usedWatts > spec.watts) tell(`warning: what runs there counts for ${usedWatts} W already, and is not stopped`);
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

export async function hostToken(options: Globals & { ttl: string }, name: string): Promise<void> {
  const answer = await (await openContext(options)).client.hosts.createJoinToken(name, { ttl: options.ttl });
  print(options.output, answer, () => console.log(answer.token));
}

export async function setRule(
  options: SetOptions<{ az: string; rack: string; host: string; preferred: boolean }>,
  name: string,
): Promise<void> {
  const { az, rack, host, preferred } = options;
  const { client, project } = await openContext(options);
  await set(kinds.rules, client.rules(project), name, options, { az, rack, host, preferred });
}

export async function setQuota(
  options: SetOptions<{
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
  printRecord(options.output, kinds.projects, await projects.get(name));
}

export async function setVolume(options: SetOptions<{ size: string }>, name: string): Promise<void> {
  const { client, project } = await openContext(options);
  await set(kinds.volumes, client.volumes(project), name, options, given({ size: options.size }));
}

export async function setRegistry(
  options: SetOptions<{ host: string; plainHttp: boolean; ca: string; otherHost: string[] }>,
  name: string,
): Promise<void> {
  const { host, plainHttp, otherHost: otherHosts } = options;
  const ca = options.ca && (await readRequired(options.ca, '--ca'));
  await set(kinds.registries, (await openContext(options)).client.registries, name, options, {
    host,
    plainHttp,
    ca,
    otherHosts,
  });
}
