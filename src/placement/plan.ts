import { phaseAt } from '../resources/hold.js';
import { type Manifest, type Plan, placementGroups } from '../resources/manifest.js';
import { parseSize } from '../resources/quantity.js';
import { recordId } from '../resources/stored.js';
import { Fleet } from './fleet.js';
import { hostInfoOf, requestOf, sizeOf } from './model.js';
import { addTo, type Tally, whyOverQuota } from './quota.js';
import { emptySite } from './room.js';
import { Scheduler } from './scheduler.js';

type Of<Name extends Manifest['kind']> = Extract<Manifest, { kind: Name }>;
type Vm = Of<'MicroVM'>;

const AT_REST = ['Stopped', 'Succeeded', 'Failed'];

/** Where the microVMs of `records` would go on the hosts of `records`. One that has `status.host` stays there. */
export function planRecords(records: readonly Manifest[], now = Date.now()): Plan {
  const ofKind = <Name extends Manifest['kind']>(kind: Name): Of<Name>[] =>
    records.filter((record): record is Of<Name> => record.kind === kind);
  const sizes = new Map(ofKind('Flavor').map(({ name, spec }) => [name, sizeOf(spec)]));
  const rules = new Map(ofKind('Rule').map((rule) => [recordId(rule), rule]));
  const quotas = new Map(ofKind('Project').map(({ name, spec }) => [name, spec.quota]));
  const holds = ofKind('Hold').filter(({ spec }) => phaseAt(spec, now) === 'Active');
  const hosts = new Map(
    ofKind('Host').map((host) => [host.name, hostInfoOf({ ...host, status: host.status ?? {} }, holds)]),
  );
  const fleet = new Fleet([...hosts.values()].map(emptySite), 'fullest first', ofKind('PowerBudget'));
  const volumes = new Map(ofKind('Volume').map((volume) => [recordId(volume), volume]));
  const volumesOf = ({ project, spec }: Vm): Of<'Volume'>[] =>
    (spec.volumes ?? []).flatMap(({ name }) => volumes.get(`${project}/${name}`) ?? []);
  for (const { spec, status } of volumes.values())
    fleet.charge(
      status?.host ?? '',
      { vcpu: 0, ramBytes: 0, gpu: 0, ports: 0, scratchBytes: parseSize(spec.size) },
      [],
    );
  const plan: Plan = { placed: [], unplaced: [] };
  const tallies = new Map<string, Tally>();
  const peers = new Map<string, string[]>();
  const ruleId = ({ project, spec }: Vm): string => `${project}/${spec.rule}`;
  const refuse = (vms: readonly Vm[], reasons: string[]): void => {
    for (const { project = '', name } of vms) plan.unplaced.push({ project, name, reasons });
  };
  const accept = (vm: Vm, host: string, gpus: string[]): void => {
    plan.placed.push({ project: vm.project ?? '', name: vm.name, host, gpus });
    for (const volume of volumesOf(vm)) volumes.set(recordId(volume), { ...volume, status: { host } });
    if (vm.spec.rule) peers.get(ruleId(vm))?.push(host) ?? peers.set(ruleId(vm), [host]);
  };

  const vms = ofKind('MicroVM');
  // Those that name their cards come first, so that no other is given the same ones.
  for (const vm of vms
    .filter(({ status }) => status?.host)
    .sort((a, b) => Number(!a.status?.gpus) - Number(!b.status?.gpus))) {
    const { host = '', gpus, phase = '' } = vm.status ?? {};
    const size = sizes.get(vm.spec.flavor);
    const site = fleet.site(host);
    if (!size || !site) {
      refuse([vm], [size ? `its host ${host} is not in the files` : `there is no flavor ${vm.spec.flavor}`]);
      continue;
    }
    const resting = AT_REST.includes(phase);
    const demand = {
      ...requestOf('', vm.spec, size, volumesOf(vm)).demand,
      ...(resting && { vcpu: 0, ramBytes: 0, gpu: 0 }),
    };
    if (gpus?.some((address) => !site.info.cards.some((card) => card.address === address))) {
      refuse([vm], [`its host ${host} lacks one of its GPUs, ${gpus.join(' ')}`]);
      continue;
    }
    if (gpus) fleet.charge(host, demand, gpus);
    accept(vm, host, gpus ?? fleet.take(site, demand).gpus);
    const tally: Tally = tallies.get(vm.project ?? '') ?? new Map();
    addTo(tally, resting ? [] : [size]);
    tallies.set(vm.project ?? '', tally);
  }

  const scheduler = new Scheduler(fleet);
  for (const group of placementGroups(vms.filter(({ status }) => !status?.host))) {
    const [first] = group;
    if (!first) continue;
    const { project = '' } = first;
    const rule = rules.get(ruleId(first));
    const members = group.flatMap((vm) => {
      const size = sizes.get(vm.spec.flavor);
      return size ? [requestOf(vm.name, vm.spec, size, volumesOf(vm))] : [];
    });
    const quota = quotas.get(project);
    const before: Tally = tallies.get(project) ?? new Map();
    const after = quota ? new Map(before) : before;
    for (const { demand } of quota ? members : []) addTo(after, [demand]);
    const obstacle =
      (members.length < group.length &&
        `there is no flavor ${group.find(({ spec }) => !sizes.has(spec.flavor))?.spec.flavor}`) ||
      (first.spec.rule && !rule && `there is no rule ${first.spec.rule} in project ${project}`) ||
      (quota && whyOverQuota(project, quota, before, after));
    const decision = obstacle
      ? { reasons: [obstacle] }
      : scheduler.place({ members, rule, peers: peers.get(ruleId(first)) ?? [] });
    if (!decision.spots) {
      refuse(group, decision.reasons);
      continue;
    }
    tallies.set(project, after);
    for (const [index, vm] of group.entries())
      accept(vm, decision.spots[index]?.host ?? '', decision.spots[index]?.gpus ?? []);
  }
  return plan;
}
