// The "set" commands whose options are the fields of a spec.

import type { Collection } from '../../client/collection.js';
import { invalidField } from '../../resources/errors.js';
import type { Hold } from '../../resources/hold.js';
import type { Kind, RecordOf } from '../../resources/kind.js';
import { kinds } from '../../resources/kinds.js';
import type { PowerBudget } from '../../resources/power-budget.js';
import { parseDuration } from '../../resources/quantity.js';
import { validate } from '../../resources/validation.js';
import { readRequired } from '../../runtime/files.js';
import { type Globals, openContext } from '../context.js';
import { printRecord } from '../output.js';
import { tell } from '../terminal.js';
import { given, writeSpec } from './spec-edits.js';

type SetOptions<Fields> = Globals & Partial<Fields> & { label?: Record<string, string> };

/** Creates the record, or changes only the fields that were given. */
async function set<K extends Kind>(
  kind: K,
  collection: Collection<K>,
  name: string,
  options: SetOptions<object>,
  fields: object,
): Promise<RecordOf<K>> {
  const record = await writeSpec(collection, name, options.label, (old) => {
    const spec = { ...Object(old?.spec), ...fields };
    validate(kind.spec, spec, `${kind.noun} ${name}`);
    return spec;
  });
  printRecord(options.output, kind, record);
  return record;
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

export async function setRule(
  options: SetOptions<{ az: string; rack: string; host: string; preferred: boolean }>,
  name: string,
): Promise<void> {
  const { az, rack, host, preferred } = options;
  const { client, project } = await openContext(options);
  await set(kinds.rules, client.rules(project), name, options, { az, rack, host, preferred });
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
