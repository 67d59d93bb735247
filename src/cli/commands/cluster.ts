// The commands that work from the folder of `weft cluster init`.

import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { ApplianceHost } from '../../cluster/appliance-host.js';
import { hostBundle } from '../../cluster/bundles.js';
import { type ClusterFolder, hostsIn, readClusterFolder, writeClusterFolder } from '../../cluster/cluster-folder.js';
import { type ClusterInput, readClusterInput } from '../../cluster/cluster-input.js';
import { operatorClient, operatorName } from '../../cluster/operator.js';
import { type Rollout, rollOut } from '../../cluster/rollout.js';
import { codeOf, WeftError } from '../../resources/errors.js';
import { parseDuration } from '../../resources/quantity.js';
import { readApplianceImage } from '../../runtime/appliance-image.js';
import { isApplianceBundle, readBundle, requireBundleFolder, writeBundle } from '../../runtime/bundle.js';
import { lockFolder } from '../../runtime/file-lock.js';
import { signAdminToken } from '../../runtime/pki.js';
import type { Globals } from '../context.js';
import { print, printTable } from '../output.js';
import { progressLines, tell } from '../terminal.js';

interface RolloutOptions extends Globals {
  dir: string;
  timeout: string;
  force?: boolean;
}

async function readInput(path: string): Promise<ClusterInput> {
  const input = await readClusterInput(path);
  for (const warning of input.warnings) tell(`warning: ${warning}`);
  return input;
}

export async function init(options: Globals & { file: string; out: string; newAppliances?: boolean }): Promise<void> {
  const { out, newAppliances } = options;
  const input = await readInput(options.file);
  const { changed, existed } = await writeClusterFolder(out, input, { newAppliances });
  const bundles = (await readClusterFolder(out)).hosts.map(({ dc, name, address }) => ({
    dc,
    host: name,
    address,
    bundle: join(out, dc),
    changed: changed.includes(dc),
  }));
  print(options.output, { config: join(out, 'client.yaml'), bundles }, () =>
    printTable(
      bundles.map(({ dc, host, address, bundle }) => ({ DC: dc, HOST: host, ADDRESS: address, BUNDLE: bundle })),
    ),
  );
  if (changed.length === 0) tell('\nNothing has changed.');
  else if (existed && !newAppliances)
    tell('\nThe bundles have changed. Appliances that already run get them from "weft cluster apply".');
  else
    tell(`
On each host, with its bundle and the image, unpack IMAGE_DIR/weft-host.tar.gz and run as root:
  weft-host/bin/weft node install --bundle BUNDLE --appliance IMAGE_DIR
Clients use ${join(out, 'client.yaml')}. The rest of ${out} holds the cluster's keys: keep it secret, and keep a copy.`);
}

export async function token(options: Globals & { dir: string; ttl: string; sub?: string }): Promise<void> {
  const { keys } = await readClusterFolder(options.dir);
  const seconds = Math.ceil(parseDuration(options.ttl) / 1000);
  const token = await signAdminToken(keys, options.sub ?? operatorName(), seconds);
  print(options.output, { token, expiresAt: new Date(Date.now() + seconds * 1000).toISOString() }, () =>
    console.log(token),
  );
}

export async function addHost(
  options: Globals & { dir: string; out: string; address: string; az: string; rack?: string; ttl: string },
  name: string,
): Promise<void> {
  const { out, address, az, rack, ttl } = options;
  const folder = await readClusterFolder(options.dir);
  if (isApplianceBundle(out))
    throw new WeftError('conflict', `${out} holds an appliance's bundle: choose another --out`);
  if (folder.hosts.some((host) => host.name === name))
    throw new WeftError('conflict', `${name} runs an appliance, and its bundle is in ${options.dir} already`);
  await requireBundleFolder(out);
  const dcs = folder.hosts.map(({ dc }) => dc);
  if (!dcs.includes(az)) throw new WeftError('invalid', `--az must be one of the DCs: ${dcs.join(', ')}`);
  const client = operatorClient(folder, 15_000);
  const old = await client.hosts
    .get(name)
    .catch((error) => (codeOf(error) === 'not_found' ? undefined : Promise.reject(error)));
  if (old && old.spec.az !== az)
    throw new WeftError('conflict', `host ${name} is in DC ${old.spec.az}: "weft host set" moves it`);
  await client.hosts.put(name, { labels: old?.labels, spec: { ...old?.spec, az, rack: rack ?? old?.spec.rack } });
  const { token, expiresAt } = await client.hosts.createJoinToken(name, { ttl });
  await writeBundle(out, hostBundle(folder.hostTemplate, { name, address }, token));
  print(options.output, { bundle: out, expiresAt }, () =>
    tell(
      `Copy ${out} and the image's weft-host.tar.gz to ${name}, unpack that, and run as root before ${expiresAt}:\n  weft-host/bin/weft node install --bundle BUNDLE`,
    ),
  );
}

async function roll(
  options: RolloutOptions,
  folder: ClusterFolder,
  change: Pick<Rollout, 'image' | 'bundles'>,
): Promise<void> {
  const client = operatorClient(folder, 5000);
  const outcomes = await rollOut({
    ...change,
    hosts: await ApplianceHost.allOf(folder),
    client,
    timeoutMs: parseDuration(options.timeout),
    force: options.force ?? false,
    progress: progressLines(),
  }).finally(() => client.close());
  print(options.output, { items: outcomes }, () =>
    printTable(outcomes.map(({ dc, outcome, release }) => ({ DC: dc, OUTCOME: outcome, RELEASE: release }))),
  );
  for (const { dc } of outcomes.filter(({ outcome }) => outcome === 'not started'))
    tell(`Start DC ${dc} from ${join(folder.dir, dc)} with "weft node install". It joins by itself.`);
}

/** Two at once could each restart a DC. */
async function alone(dir: string, work: () => Promise<void>): Promise<void> {
  await readClusterFolder(dir);
  const lock = await lockFolder(dir, 'weft cluster', 'wait for it to end');
  await work().finally(() => lock.stop());
}

export function upgrade(options: RolloutOptions & { appliance: string }): Promise<void> {
  return alone(options.dir, async () => {
    const image = { ...(await readApplianceImage(options.appliance)), dir: options.appliance };
    await roll(options, await readClusterFolder(options.dir), { image });
    tell('The hosts\' own daemons are as they were: see "weft host upgrade".');
  });
}

/** Another name, address or port stands for another host, which can replace only one that is gone. */
async function refuseLiveMoves(before: ClusterFolder, { file }: ClusterInput): Promise<void> {
  for (const host of await ApplianceHost.allOf(before)) {
    const { dc, name, address, port } = host.place;
    const stays = hostsIn(file).some((place) => isDeepStrictEqual(place, host.place));
    if (!stays && (await host.state().catch(() => undefined)))
      throw new WeftError(
        'conflict',
        `the appliance of DC ${dc} runs on ${name} at ${address}:${port}, and that cannot change while this host runs. Nothing was written`,
      );
  }
}

export function apply(options: RolloutOptions & { file: string }): Promise<void> {
  const { dir } = options;
  return alone(dir, async () => {
    const before = await readClusterFolder(dir);
    const input = await readInput(options.file);
    await refuseLiveMoves(before, input);
    await writeClusterFolder(dir, input);
    const folder = await readClusterFolder(dir);
    if (JSON.stringify(before.hostTemplate) !== JSON.stringify(folder.hostTemplate))
      tell(
        'Hosts without an appliance keep their settings until you give them a new bundle from "weft cluster add-host".',
      );
    const bundles = await Promise.all(
      folder.hosts.map(async ({ dc }) => [dc, await readBundle(join(dir, dc))] as const),
    );
    await roll(options, folder, { bundles: new Map(bundles) });
  });
}
