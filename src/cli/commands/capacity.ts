// What there is room for: a project's view, and an admin's view of the cards.
import { WeftError } from '../../resources/errors.js';
import { hostKind } from '../../resources/host.js';
import { type Globals, openContext } from '../context.js';
import { print, printRecord, printTable } from '../output.js';
import { tell } from '../terminal.js';

export async function capacity(options: Globals): Promise<void> {
  const { client, project } = await openContext(options);
  const answer = await client.capacity(project);
  const { quota, used, flavors } = answer;
  print(options.output, answer, () => {
    const plain = (['microvms', 'vcpu', 'ram', 'volumes', 'storage', 'weights'] as const).map((name) => ({
      RESOURCE: name,
      USED: used[name] ?? '0B',
      QUOTA: quota[name] ?? 'none',
    }));
    const gpus = Object.keys({ ...quota.gpus, ...used.gpus }).map((type) => ({
      RESOURCE: type,
      USED: used.gpus[type] ?? 0,
      QUOTA: quota.gpus?.[type] ?? 'none',
    }));
    printTable([...plain, ...gpus]);
    console.log();
    printTable(
      flavors.map(({ name, fits, onHosts }) => ({
        FLAVOR: name,
        'MORE THAT FIT': fits,
        'LIMITED BY': fits < onHosts ? 'quota' : 'hosts',
      })),
    );
  });
}

export async function listGpus(options: Globals): Promise<void> {
  const { client } = await openContext(options);
  const projects = (await client.projects.list()).items;
  const vms = (await Promise.all(projects.map(({ name }) => client.microvms(name).list()))).flatMap(
    ({ items }) => items,
  );
  const holders = new Map(
    vms.flatMap(({ project, name, status }) =>
      (status.gpus ?? []).map((address) => [`${status.host} ${address}`, `${project}/${name}`]),
    ),
  );
  const items = (await client.hosts.list()).items.flatMap(({ name: host, spec, status }) =>
    (status.gpus ?? []).map((gpu) => {
      const disabled = spec.disabledGpus?.some((address) => address === gpu.address || address === gpu.card) ?? false;
      return { host, ...gpu, disabled, heldBy: holders.get(`${host} ${gpu.address}`) };
    }),
  );
  const rows = items.map(({ host, address, type, numaNode, disabled, problem, heldBy }) => {
    const state = problem ? 'broken' : disabled ? 'disabled' : heldBy ? 'held' : 'free';
    return {
      HOST: host,
      ADDRESS: address,
      TYPE: type,
      NUMA: numaNode,
      STATE: state,
      'HELD BY': heldBy,
      PROBLEM: problem,
    };
  });
  print(options.output, { items }, () => (rows.length > 0 ? printTable(rows) : tell('No host offers a GPU.')));
}

export async function setGpu(
  action: 'enable' | 'disable',
  options: Globals,
  name: string,
  address: string,
): Promise<void> {
  const host = await (await openContext(options)).client.hosts.update(name, ({ spec, status }) => {
    const known = [...(status.gpus ?? []).flatMap((gpu) => [gpu.address, gpu.card]), ...(spec.disabledGpus ?? [])];
    if (!known.includes(address))
      throw new WeftError('not_found', `host ${name} has no GPU ${address}: see "weft gpu ls"`);
    const disabled = [
      ...(spec.disabledGpus ?? []).filter((each) => each !== address),
      ...(action === 'disable' ? [address] : []),
    ];
    return { spec: { ...spec, disabledGpus: disabled.length > 0 ? disabled : undefined } };
  });
  printRecord(options.output, hostKind, host);
}
