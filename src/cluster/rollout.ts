// Takes a new image or new bundles to the appliances, one DC at a time. All progress is on the hosts, so it can be run again.
import { stat } from 'node:fs/promises';
import { join } from 'node:path';
import type { WeftClient } from '../client/weft-client.js';
import { type ApplianceImage, bootParts, imageFiles, releaseName } from '../resources/appliance-image.js';
import { type Bundle, type Release, releaseId } from '../resources/bundle.js';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import type { Cluster } from '../resources/messages.js';
import type { ApplianceState } from '../rpc/appliance-contract.js';
import { bundleId } from '../runtime/bundle.js';
import { pause } from '../runtime/waiting.js';
import type { ApplianceHost } from './appliance-host.js';

const POLL_MS = 500;
/** How long a cluster that this has not disturbed gets to look healthy. */
const FIRST_PATIENCE_MS = 60_000;
/** For an appliance to stop, which its trial's time does not count. */
const STOP_MS = 90_000;

export interface Rollout {
  hosts: readonly ApplianceHost[];
  client: WeftClient;
  image?: ApplianceImage & { dir: string };
  /** By DC. */
  bundles?: Map<string, Bundle>;
  timeoutMs: number;
  /** Go on although other DCs are down. */
  force: boolean;
  progress(step: string, detail?: string): void;
}

export interface DcOutcome {
  dc: string;
  outcome: 'changed' | 'unchanged' | 'not started' | 'skipped';
  release?: string;
}

/** One that is down anyway goes first, and the leader last, so that writes pause for one handover only. */
function nextDc(pending: readonly string[], cluster: Cluster | undefined): string | undefined {
  const rank = (dc: string): number =>
    dc === cluster?.leader ? 2 : Number(cluster?.members.some(({ name, healthy }) => name === dc && healthy) ?? 0);
  return pending.toSorted((a, b) => rank(a) - rank(b))[0];
}

function wantedOn({ image, bundles }: Rollout, { place }: ApplianceHost, { current }: ApplianceState): Release {
  const bundle = bundles?.get(place.dc);
  return { image: image ?? current.image, bundle: bundle ? bundleId(bundle) : current.bundle };
}

/** Asks until `check` gives no complaint. At the deadline, the last complaint is the error. */
async function insist(timeoutMs: number, check: () => Promise<string | undefined>): Promise<void> {
  const deadline = performance.now() + timeoutMs;
  for (;;) {
    const complaint = await check().catch(messageOf);
    if (complaint === undefined) return;
    if (performance.now() > deadline) throw new WeftError('unavailable', complaint);
    await pause(POLL_MS);
  }
}

/** The state once no trial is under way. */
async function settled({ timeoutMs }: Rollout, host: ApplianceHost): Promise<ApplianceState> {
  let state: ApplianceState | undefined;
  await insist(timeoutMs + STOP_MS, async () => {
    state = await host.state();
    return (
      state.trial &&
      `DC ${host.place.dc} is still trying ${releaseName(state.trial.image)}; run this again to see how that ends`
    );
  });
  return state ?? host.state();
}

async function sendImage({ image, progress }: Rollout, host: ApplianceHost, stored: readonly string[]): Promise<void> {
  if (!image) return;
  for (const part of bootParts.filter((each) => !stored.includes(image.sha256[each]))) {
    const path = join(image.dir, imageFiles[part]);
    const { size } = await stat(path);
    await host.storeFile(path, image.sha256[part], (sent) =>
      progress(`DC ${host.place.dc}: sending the image`, `${imageFiles[part]} ${Math.floor((100 * sent) / size)}%`),
    );
  }
}

/** `dcs` are those that stay up. */
function requireHealthy({ client }: Rollout, dcs: readonly string[], patienceMs: number): Promise<void> {
  const advice = 'Nothing more was restarted. Mend that first, or add --force to risk the quorum';
  return insist(patienceMs, async () => {
    if (dcs.length === 0) return undefined;
    const { members = [], leader = null, blobCopies = 3 } = (await client.cluster().catch(() => undefined)) ?? {};
    const down = dcs.filter((dc) => !members.some(({ name, healthy }) => name === dc && healthy));
    if (down.length > 0) return `DC ${down.join(' and ')} is not healthy. ${advice}`;
    if (leader === null) return `the cluster has no leader. ${advice}`;
    const needed = members.filter(({ healthy }) => healthy).length;
    return blobCopies < needed ? `only ${blobCopies} DCs hold every imported image yet. ${advice}` : undefined;
  });
}

async function change(rollout: Rollout, host: ApplianceHost, wanted: Release): Promise<void> {
  const { image, bundles, timeoutMs, force, progress } = rollout;
  const { dc } = host.place;
  progress(`DC ${dc}: restarting as ${releaseName(wanted.image)}, and waiting until it is ready`);
  await host.tryRelease({ image, bundle: bundles?.get(dc) ?? {}, timeoutMs, force }).catch(async (error) => {
    // Only the answer may have been lost.
    if (codeOf(error) !== 'host_unreachable') throw error;
    const { current, failure } = await settled(rollout, host);
    if (!failure && releaseId(current) !== releaseId(wanted)) throw error;
  });
  await seeThrough(rollout, host, wanted);
}

/** Waits for the trial of `wanted` to end, and throws if it was rolled back. */
async function seeThrough(rollout: Rollout, host: ApplianceHost, wanted: Release): Promise<void> {
  const { timeoutMs, force, progress } = rollout;
  const { dc } = host.place;
  const { current, failure, ready } = await settled(rollout, host);
  if (releaseId(current) === releaseId(wanted))
    return progress(`DC ${dc}: ${ready || !force ? 'ready' : 'answers, but has no quorum yet'}`);
  progress(`DC ${dc}: failed, and is going back to ${releaseName(current.image)}`);
  const back = await insist(timeoutMs + STOP_MS, async () =>
    (await host.state()).ready ? undefined : 'not ready',
  ).then(
    () => 'is ready again',
    () => 'is not ready yet',
  );
  throw new WeftError(
    'environment',
    `DC ${dc} was rolled back and ${back}, and no further DC was touched: ${failure ?? 'another change came between'}`,
  );
}

/** A host that the cluster has never heard of belongs to a DC that is being added. */
async function excuse(
  { client, force, progress }: Rollout,
  { place }: ApplianceHost,
  error: unknown,
): Promise<DcOutcome> {
  const { dc, name } = place;
  const unknown = await client.hosts.get(name).then(
    () => false,
    (refusal) => codeOf(refusal) === 'not_found',
  );
  if (unknown) return { dc, outcome: 'not started' };
  if (!force)
    throw new WeftError('unavailable', `${messageOf(error)}. Nothing was restarted; --force leaves DC ${dc} out`);
  progress(`DC ${dc}: left out, because ${messageOf(error)}`);
  return { dc, outcome: 'skipped' };
}

export async function rollOut(rollout: Rollout): Promise<DcOutcome[]> {
  const { hosts, client, timeoutMs, force, progress } = rollout;
  const outcomes = new Map<string, DcOutcome>();
  const pending = new Map<string, { host: ApplianceHost; wanted: Release }>();
  let patienceMs = Math.min(FIRST_PATIENCE_MS, timeoutMs);
  for (const host of hosts) {
    const { dc } = host.place;
    let state: ApplianceState;
    try {
      state = await host.state();
    } catch (error) {
      if (codeOf(error) === 'conflict') throw error;
      outcomes.set(dc, await excuse(rollout, host, error));
      continue;
    }
    if (state.trial) {
      progress(`DC ${dc}: waiting for the change that is under way`);
      const same = wantedOn(rollout, host, state);
      if (releaseId(state.trial) === releaseId(same)) await seeThrough(rollout, host, same);
      state = await settled(rollout, host);
      patienceMs = timeoutMs;
    }
    const wanted = wantedOn(rollout, host, state);
    const differs = releaseId(wanted) !== releaseId(state.current);
    outcomes.set(dc, { dc, outcome: differs ? 'changed' : 'unchanged', release: releaseName(wanted.image) });
    if (differs) pending.set(dc, { host, wanted });
    // Before any restart, so that a full disk or a slow link cannot leave the cluster half changed.
    if (differs) await sendImage(rollout, host, state.files);
  }
  const members = [...outcomes.values()].flatMap(({ dc, release }) => (release ? [dc] : []));
  if (pending.size > 0 && members.length === 2 && !force)
    throw new WeftError(
      'conflict',
      'only two DCs run, so writes stop while either restarts. Nothing was restarted: add --force to accept that',
    );
  for (;;) {
    const dc = nextDc(
      [...pending.keys()],
      pending.size > 1 ? await client.cluster().catch(() => undefined) : undefined,
    );
    const next = pending.get(dc ?? '');
    if (!dc || !next) return [...outcomes.values()];
    if (!force)
      await requireHealthy(
        rollout,
        members.filter((other) => other !== dc),
        patienceMs,
      );
    await change(rollout, next.host, next.wanted);
    pending.delete(dc);
    patienceMs = timeoutMs;
  }
}
