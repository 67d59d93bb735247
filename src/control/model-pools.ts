// The pool that a model has to itself, or shares with the other models of its ComfyUI environment.

import { randomUUID } from 'node:crypto';
import type { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import { environmentOf } from '../resources/comfyui.js';
import { invalidField, quote, WeftError } from '../resources/errors.js';
import { HOST_BUILD } from '../resources/image.js';
import { microVmKind } from '../resources/microvm.js';
import { modelDefaults, profileName } from '../resources/model.js';
import { jsonBytes } from '../resources/names.js';
import { formatSize, MiB } from '../resources/quantity.js';
import { recordId } from '../resources/stored.js';
import type { StoredModel } from '../resources/stored-model.js';
import { guestsOf, type PoolGuest, type PoolVersion, type StoredPool } from '../resources/stored-pool.js';
import { templateSchema } from '../resources/template.js';
import { type WeightSet, weightFolders } from '../resources/weights.js';
import { randomId } from '../runtime/secrets.js';
import { environmentHosting } from './comfyui.js';
import { engineLaunch } from './engines.js';
import { narrowing, withMembers } from './environment-fit.js';
import { type HostedProfile, hostingOf } from './hosting.js';
import { withInternal } from './lifecycle.js';
import { hashOf, sharesReplicas, withProfiles } from './pool-versions.js';
import { replicasOf, stateOf } from './replicas.js';
import { whyNoHost } from './runnable.js';
import { guestPathOf, weightSetOf } from './weights.js';

const HEALTH_TIMEOUT_MS = 5000;
/** One step of a pool writes its two versions and the status of every member, all in one transaction. So does an apply. */
const MOST = { members: 64, memberBytes: 1.5 * MiB, versionBytes: MiB };
/** Raise it only if replicas that an earlier release started must be replaced, at their model's next change. */
const LAUNCH_VERSION = 1;

function othersIn(state: State, pool: string, { name }: StoredModel): StoredModel[] {
  return state.find('models', 'pool', pool).flatMap(({ row }) => (row.name === name ? [] : row));
}

/** Of the tenant's inputs alone, so that a release which starts an engine a little differently restarts nothing. */
function setupOf(
  { profile, source, weights: [first] }: HostedProfile,
  model: string,
  serve: PoolGuest['serve'],
): string {
  const { flavor, stopGrace, ...template } = templateSchema.parse(profile);
  const { engine, args = [] } = profile;
  // ComfyUI is told neither.
  const loads =
    engine === 'comfyui' ? [] : [model, first && [guestPathOf(first), first.files.map(({ path }) => path).sort()]];
  return hashOf([LAUNCH_VERSION, engine, template, args, source?.digest, serve.port, serve.healthPath, loads]);
}

function guestOf(hosted: HostedProfile, model: string, at: string): { guest: PoolGuest; set: WeightSet | undefined } {
  const { profile, source } = hosted;
  const {
    entrypoint = profile.entrypoint,
    command,
    env,
    config,
    gpusOption,
    port,
    healthPath,
    keyVariable,
  } = engineLaunch({ ...hosted, model, at });
  const volumes = [...new Set(hosted.weights.flatMap((each) => each.source.volume ?? []))].sort();
  const template = {
    ...templateSchema.parse(profile),
    entrypoint,
    command: command.length > 0 ? command : undefined,
    env: { ...env, ...profile.env },
    config,
    volumes:
      volumes.length > 0
        ? volumes.map((name) => ({ name, path: `${weightFolders.volumes}/${name}`, readOnly: true }))
        : undefined,
  };
  const [issue] = microVmKind.spec.safeParse(template).error?.issues ?? [];
  if (issue) throw invalidField(at, `its replica's ${issue.path.join('.')}: ${issue.message}`);
  const set = weightSetOf(hosted.weights);
  const serve = { port, healthPath, keyVariable, healthTimeoutMs: HEALTH_TIMEOUT_MS };
  const { engine, priority = modelDefaults.priority, weight = modelDefaults.weight } = profile;
  const setup = setupOf(hosted, model, serve);
  const guest = {
    guest: hashOf([setup, template.flavor, template.stopGrace, volumes, set?.id]),
    setup,
    template,
    source,
    serve,
    weights: set && { id: set.id, bytes: set.files.reduce((sum, { bytes }) => sum + bytes, 0) },
    gpusOption,
    profile: { name: profileName(profile), engine, priority, weight, model },
  };
  return { guest, set };
}

/** `name` is the model's, or the environment's. */
function poolVersionOf(state: State, project: string, name: string, models: readonly StoredModel[]): PoolVersion {
  const members = models
    .toSorted((a, b) => (a.name < b.name ? -1 : 1))
    .map((model) => ({ model, hosting: hostingOf(model) }));
  const alone = members.find(({ model }) => !model.spec.comfyui)?.hosting;
  const { profiles, azs, scale, concurrency, timeoutMs, drainMs, startMs } =
    alone ?? environmentHosting(state, members);
  const made = profiles.map((hosted, index) =>
    guestOf(hosted, hosted.profile.model ?? recordId({ project, name }), `spec.profiles[${index}]`),
  );
  const names = alone ? undefined : members.map(({ model }) => model.name);
  const [first, ...others] = made.map(({ guest }) => ({
    ...guest,
    profile: guest.profile && { ...guest.profile, members: names },
  }));
  if (!first) throw invalidField('spec.profiles', 'must have a profile');
  return {
    ...first,
    version: randomUUID(),
    protocol: 'http',
    azs,
    alternatives: others.length > 0 ? others : undefined,
    weightSets: [...new Map(made.flatMap(({ set }) => (set ? [[set.id, set] as const] : []))).values()],
    snapshot: false,
    serving: { concurrency, path: '/', timeoutMs, drainMs },
    scale,
    startMs,
  };
}

function putVersion(
  draft: Draft,
  id: string,
  pool: StoredPool,
  version: PoolVersion,
  members: readonly StoredModel[],
): void {
  const live = replicasOf(draft, id).filter((vm) => stateOf(draft, vm) !== 'stopping');
  const running = new Set(live.flatMap(({ internal }) => internal.replica?.guest ?? []));
  const changed = withProfiles({ ...pool, current: withMembers(draft, pool.current, members) }, version, running);
  draft.put('pools', id, changed);
  // The pool's next step would be too late: gateways use a member's new spec as soon as they see it.
  for (const vm of live) {
    const { replica } = vm.internal;
    const profile = guestsOf(changed.current).find(({ guest }) => guest === replica?.guest)?.profile;
    if (replica && profile?.members && profile.members.join() !== replica.profile?.members?.join())
      draft.put('microvms', recordId(vm), withInternal(vm, { replica: { ...replica, profile } }));
  }
}

/** If `version` only needs less than the current one, it inherits its proof and the replicas that have booted. */
function handOver(draft: Draft, id: string, pool: StoredPool, version: PoolVersion): StoredPool {
  const heirs = narrowing(draft, pool.current, version);
  if (!heirs) return pool;
  for (const vm of replicasOf(draft, id)) {
    const { replica } = vm.internal;
    const guest = heirs.get(replica?.guest ?? '');
    if (replica && guest && ['healthy', 'unhealthy', 'lost'].includes(stateOf(draft, vm)))
      draft.put('microvms', recordId(vm), withInternal(vm, { replica: { ...replica, guest } }));
  }
  // Failures are not passed on: they may have come from what has gone.
  const proven = [...heirs].filter(([old]) => pool.current.records?.[old]?.proven);
  const records = Object.fromEntries(proven.map(([, guest]) => [guest, { proven: true as const }]));
  return { ...pool, current: { ...version, records } };
}

function checkSize(members: readonly StoredModel[], version: PoolVersion): void {
  if (members.length > MOST.members || jsonBytes(members) > MOST.memberBytes)
    throw invalidField(
      'spec.comfyui.environment',
      `is full: an environment takes ${MOST.members} models, whose records have ${formatSize(MOST.memberBytes)} together`,
    );
  if (jsonBytes(version) > MOST.versionBytes)
    throw invalidField(
      'spec',
      `its profiles and the lists of their files are larger than ${formatSize(MOST.versionBytes)}`,
    );
}

function checkRunnable(state: State, name: string, version: PoolVersion): void {
  const reasons: string[] = [];
  for (const { template, source, profile, weights } of guestsOf(version)) {
    const build = template.image === HOST_BUILD && !source ? profile?.engine : undefined;
    const never = whyNoHost(state, name, template, version.azs, { weightBytes: weights?.bytes, build });
    if (!never) return;
    reasons.push(`profile ${profile?.name}: ${never}`);
  }
  throw new WeftError(
    'unplaceable',
    `cannot place ${quote(name)}: ${reasons.join('; ')}`,
    reasons.map((message, index) => ({ field: `spec.profiles[${index}]`, message })),
  );
}

/** The pool goes with its last model, and then its replicas drain. */
export function leavePool(draft: Draft, model: StoredModel): void {
  const id = model.internal.pool ?? '';
  const pool = draft.get('pools', id)?.row;
  if (!pool) return;
  const others = othersIn(draft, id, model);
  if (others.length === 0) return void draft.delete('pools', id);
  try {
    const version = poolVersionOf(draft, pool.project, pool.owner.name, others);
    const isSame = sharesReplicas(pool.current, version);
    putVersion(draft, id, isSame ? pool : handOver(draft, id, pool, version), version, others);
  } catch (error) {
    // What runs will do for those that stay, even if a flavor has changed so that they could not be put together anew.
    if (!(error instanceof WeftError)) throw error;
  }
}

/** The other models of its ComfyUI environment. */
export function fellowsOf(state: State, model: StoredModel): StoredModel[] {
  const environment = environmentOf(model);
  const all = environment ? state.find('models', 'project', model.project ?? '') : [];
  return all.flatMap(({ row }) => (row.name !== model.name && environmentOf(row) === environment ? row : []));
}

/** The id of the pool that `model` belongs in, which may not exist yet. */
export function poolFor(state: State, model: StoredModel, old: StoredModel | undefined): string {
  const environment = environmentOf(model);
  const siblings = environment ? state.find('models', 'project', model.project ?? '') : [];
  const shared = siblings.find(({ row }) => environmentOf(row) === environment)?.row.internal.pool;
  if (shared) return shared;
  // A ComfyUI replica can stand in for no other, nor any other for it.
  const own = !old?.spec.comfyui === !environment ? old?.internal.pool : undefined;
  return own && othersIn(state, own, model).length === 0 ? own : randomUUID();
}

/** Makes or changes the pool, so that it suits `model` and its other members. */
export function joinPool(draft: Draft, id: string, model: StoredModel): void {
  const { project = '' } = model;
  const name = environmentOf(model) ?? model.name;
  const members = [model, ...othersIn(draft, id, model)];
  const version = poolVersionOf(draft, project, name, members);
  checkSize(members, version);
  const pool = draft.get('pools', id)?.row;
  const isKnown = (known: PoolVersion | undefined): boolean =>
    known !== undefined && sharesReplicas(known, version) && known.azs?.join() === version.azs?.join();
  // A model whose hosts have gone can still be scaled down.
  if (!isKnown(pool?.current) && !isKnown(pool?.next)) checkRunnable(draft, model.name, version);
  if (pool) putVersion(draft, id, { ...pool, owner: { ...pool.owner, name } }, version, members);
  else
    draft.put('pools', id, { project, owner: { kind: 'Model', name, uid: randomId() }, current: version, hosts: [] });
}
