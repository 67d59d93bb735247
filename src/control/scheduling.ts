// Turns the cluster's state into placement's input, and a decision into a claim.

import { type Group, type Request, requestOf, type Spot } from '../placement/model.js';
import { assignPorts } from '../placement/ports.js';
import { type Decision, Scheduler } from '../placement/scheduler.js';
import type { State } from '../raft-view/state.js';
import type { Launch } from '../resources/guest.js';
import { HOST_BUILD } from '../resources/image.js';
import { type Claim, recordId, type StoredMicroVm } from '../resources/stored.js';
import type { Membership } from '../resources/stored-pool.js';
import { randomId } from '../runtime/secrets.js';
import { claimsOn, fleetOf, weightsOf } from './occupancy.js';
import { whyUnsettled } from './settling.js';
import { whyNameIsBusy } from './strays.js';
import { mountsOf, volumesOf, whyVolumesAreBusy } from './volumes.js';

type Vm = StoredMicroVm;

/** Its home is the host of its disk. One that has no disk yet may go anywhere. */
export type Where = 'home' | 'elsewhere' | 'anywhere';

/** How many waiting groups a newcomer is made to queue behind. The pass over all that wait has no such limit. */
const QUEUE_DEPTH = 1000;
/** So that one project's backlog does not idle the whole cluster. */
const RESERVATIONS_PER_PROJECT = 8;

const ONE_HOST: Group['rule'] = { name: 'one-host-for-a-chart', spec: { host: 'same' } };

/** The part of its launch that its controller decides. */
function ownerLaunchOf(
  state: State,
  { project = '', internal }: Vm,
): Pick<Launch, 'serve' | 'task' | 'weights' | 'projectUid'> {
  const launch = internal.owner?.launch ?? {};
  return launch.weights ? { ...launch, projectUid: state.get('projects', project)?.row.internal.uid } : launch;
}

/** A scheduler over all hosts, charged with every claim. `own` is a row that is newer than the state's. */
export function openScheduler(state: State, own?: Vm): Scheduler {
  return new Scheduler(fleetOf(state, own));
}

/** The engine, if it runs its host's build of that. */
function buildOf({ spec, internal: { source, replica } }: Vm): string | undefined {
  return spec.image === HOST_BUILD && !source ? replica?.profile?.engine : undefined;
}

function requestFor(state: State, vm: Vm, where: Where): Request {
  const { claim, size, replica, owner } = vm.internal;
  const request = {
    ...requestOf(recordId(vm), vm.spec, size, volumesOf(state, vm)),
    azs: replica?.azs ?? owner?.azs,
    replica: (replica ?? owner) && true,
    engine: owner?.launch.serve?.keyVariable ? true : undefined,
    pod: vm.internal.pod && true,
    build: buildOf(vm),
    weights: weightsOf(ownerLaunchOf(state, vm)),
  };
  if (!claim || where === 'anywhere') return request;
  if (where === 'elsewhere') return { ...request, leaving: claim.host };
  // What its disk has beyond its flavor's size is no room for a volume.
  const scratchBytes = Math.min(claim.scratchBytes, vm.internal.size.scratchBytes);
  return { ...request, home: { host: claim.host, scratchBytes, ports: claim.ports.length } };
}

/** `vms` share their project and rule. */
export function groupOf(state: State, vms: readonly Vm[], where: Where): Group {
  const members = vms.map((vm) => requestFor(state, vm, where));
  const [first] = vms;
  if (first?.internal.pod) return { members, rule: ONE_HOST, peers: [] };
  const ruleId = `${first?.project}/${first?.spec.rule}`;
  const rule = first?.spec.rule === undefined ? undefined : state.get('rules', ruleId)?.row;
  const own = new Set(members.map(({ id }) => id));
  const leaving = members[0]?.leaving;
  const left = state.get('hosts', leaving ?? '')?.row.status;
  const emptying = left?.draining || left?.phase !== 'Ready';
  const peers = (rule ? state.find('microvms', 'rule', ruleId) : []).flatMap(({ id, row: { spec, internal } }) => {
    const { claim, goal } = internal;
    // Those that are leaving the same host will follow, and must not tie it to that host.
    const follows = emptying && goal === 'run' && spec.onHostLoss === 'move' && claim?.host === leaving;
    return claim && goal !== 'delete' && !own.has(id) && !follows ? [claim.host] : [];
  });
  return { members, rule: rule && { name: rule.name, spec: rule.spec }, peers };
}

/** The hosts that have the set, or are fetching it. */
function holdersOf({ fleet }: Scheduler, state: State, key: string): string[] {
  return fleet.all.sites
    .filter(
      ({ info, weights }) => weights.has(key) || state.get('hosts', info.name)?.row.internal.weights?.includes(key),
    )
    .map(({ info }) => info.name);
}

/**
 * In each AZ that it prefers, the hosts that have its weights come first, then those that have run its pool: they have
 * the image and the snapshot. Callers wait for a pool's first replica, so for that one weights count more than the AZ.
 */
function placeReplica(scheduler: Scheduler, state: State, vm: Vm, { pool, prefer = [] }: Membership): Decision {
  const request = requestFor(state, vm, 'home');
  const warm = state.get('pools', pool)?.row.hosts ?? [];
  const holders = request.weights ? holdersOf(scheduler, state, request.weights.key) : [];
  const best = holders.filter((host) => warm.includes(host));
  const withWeights = (az: string) => [best, holders].flatMap((among) => (among.length > 0 ? [{ az, among }] : []));
  const isFirst = (): boolean =>
    !state.find('microvms', 'pool', pool).some(({ row: { internal } }) => internal.claim && internal.goal === 'run');
  const wishes = [
    ...(holders.length > 0 && isFirst() ? prefer.flatMap(withWeights) : []),
    ...prefer.flatMap((az) => [...withWeights(az), { az, among: warm }, { az }]),
  ];
  const wish = wishes.find((each) => scheduler.fits({ ...request, ...each }));
  return scheduler.place({ members: [{ ...request, ...wish }], peers: [] });
}

function placeRelease(
  scheduler: Scheduler,
  state: State,
  vms: readonly Vm[],
  { pool, prefer = [] }: Membership,
): Decision {
  const group = groupOf(state, vms, 'home');
  const among = state.get('pools', pool)?.row.hosts ?? [];
  for (const wish of prefer.flatMap((az) => [{ az, among }, { az }])) {
    const decision = scheduler.place({ ...group, members: group.members.map((member) => ({ ...member, ...wish })) });
    if (decision.spots) return decision;
  }
  return scheduler.place(group);
}

/** A microVM starts where its disk is. One that may move leaves if that host is draining or cannot take it. */
export function choose(scheduler: Scheduler, state: State, vms: readonly Vm[]): Decision {
  const unsettled = whyUnsettled(state);
  if (unsettled) return { reasons: [unsettled] };
  const busy = vms.flatMap((vm) => whyVolumesAreBusy(state, vm) ?? whyNameIsBusy(state, vm) ?? []);
  if (busy.length > 0) return { reasons: busy.slice(0, 1) };
  const lead = vms.find(({ internal }) => internal.replica);
  const replica = lead?.internal.replica;
  if (lead && replica)
    return vms.length > 1
      ? placeRelease(scheduler, state, vms, replica)
      : placeReplica(scheduler, state, lead, replica);
  const claim = vms[0]?.spec.onHostLoss === 'move' ? vms[0].internal.claim : undefined;
  const place = (where: Where): Decision => scheduler.place(groupOf(state, vms, where));
  if (!claim) return place('home');
  const draining = state.get('hosts', claim.host)?.row.status.draining;
  const first = place(draining ? 'elsewhere' : 'home');
  const second = first.spots ? first : place(draining ? 'home' : 'elsewhere');
  return second.spots ? second : first;
}

export function chooseElsewhere(state: State, vm: Vm): Decision {
  const busy = whyNameIsBusy(state, vm);
  const { claim } = vm.internal;
  // It stops before it starts again, so its power is free for it.
  const unplugged = claim ? { ...vm, internal: { ...vm.internal, claim: { ...claim, watts: 0 } } } : vm;
  return busy ? { reasons: [busy] } : openScheduler(state, unplugged).place(groupOf(state, [vm], 'elsewhere'));
}

/** The groups that wait for room, oldest first. */
export function waitingGroups(state: State): Vm[][] {
  const groups = new Map<string, Vm[]>();
  for (const { row: vm } of state.find('microvms', 'phase', 'Pending')) {
    const { claim, waiting, uid } = vm.internal;
    // The microVMs of a removed host are about to be taken off it.
    if (!waiting || (claim && !state.get('hosts', claim.host))) continue;
    groups.get(waiting.group ?? uid)?.push(vm) ?? groups.set(waiting.group ?? uid, [vm]);
  }
  const since = ([first]: Vm[]): number => first?.internal.waiting?.since ?? 0;
  return [...groups.values()].sort((a, b) => since(a) - since(b));
}

/** Gives waiting groups their turns. If one does not fit and has waited long, what it needs is kept from those behind it. */
export function turnTaker(scheduler: Scheduler, state: State): (vms: readonly Vm[]) => Decision {
  const reservations = new Map<string | undefined, number>();
  return (vms) => {
    const decision = choose(scheduler, state, vms);
    const { project, internal } = vms[0] ?? {};
    const overdue = (internal?.waiting?.reserveAt ?? Number.POSITIVE_INFINITY) <= Date.now();
    const count = reservations.get(project) ?? 0;
    if (
      !decision.spots &&
      overdue &&
      count < RESERVATIONS_PER_PROJECT &&
      scheduler.reserve(groupOf(state, vms, 'home'))
    ) {
      reservations.set(project, count + 1);
    }
    return decision;
  };
}

/** A scheduler for newcomers, on which those that wait have had their turns. */
export function openQueue(state: State, newcomers: readonly Vm[]): Scheduler {
  const scheduler = openScheduler(state);
  const own = new Set(newcomers.map(({ internal }) => internal.uid));
  const ahead = waitingGroups(state).filter((vms) => !vms.some(({ internal }) => own.has(internal.uid)));
  ahead.slice(0, QUEUE_DEPTH).forEach(turnTaker(scheduler, state));
  return scheduler;
}

/** A claim with a new instance. */
export function claimOn(state: State, vm: Vm, { host, gpus }: Spot): Claim {
  const { claim, size, uid, leaseMs, pod } = vm.internal;
  const build = buildOf(vm);
  const source = build ? state.get('hosts', host)?.row.internal.builds?.[build] : vm.internal.source;
  const held = claim?.host === host ? claim : undefined;
  const {
    image,
    entrypoint,
    command = [],
    env = {},
    user,
    workdir,
    restart,
    secrets = [],
    ports: wanted = [],
  } = vm.spec;
  const taken = new Set<number>();
  for (const other of wanted.length > 0 ? claimsOn(state, host, vm) : [])
    if (other !== held) for (const port of other.ports) taken.add(port.host);
  const range = state.get('hosts', host)?.row.status.publishedPorts ?? { from: 1, to: 0 };
  const ports = assignPorts(wanted, held?.ports ?? [], taken, range, Number.parseInt(uid.slice(0, 8), 16));
  // A scratch disk never shrinks.
  const scratchBytes = Math.max(size.scratchBytes, held?.scratchBytes ?? 0);
  const launch: Launch = {
    project: vm.project ?? '',
    hostname: vm.name,
    image: pod ? 'busybox' : image,
    source,
    driver: size.driver,
    entrypoint: entrypoint && { args: entrypoint },
    command,
    env,
    user,
    workdir,
    restart,
    secrets,
    volumes: mountsOf(state, vm),
    shmBytes: size.shmBytes,
    vcpu: size.vcpu,
    ramBytes: size.ramBytes,
    scratchBytes,
    ports,
    gpus,
    gpuType: size.gpuType,
    ...ownerLaunchOf(state, vm),
  };
  if (pod) {
    const { release, index, count, job, images } = pod;
    launch.pod = { release, index, count, job, images: images.map(({ name, source }) => ({ name, source })) };
  }
  return {
    uid: held?.uid ?? randomId(),
    host,
    scratchBytes,
    ports,
    instance: { id: randomId(), stop: false, launch, leaseMs },
    watts: size.watts,
  };
}
