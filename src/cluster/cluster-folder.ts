// The folder that `weft cluster init` writes. Whoever has it is the cluster's operator.

import { existsSync } from 'node:fs';
import { readdir } from 'node:fs/promises';
import { join } from 'node:path';
import { z } from 'zod';
import { bundleSchema, layoutSchema, whyNotSameCluster } from '../resources/bundle.js';
import { type ClusterFile, hostOf } from '../resources/cluster-file.js';
import { WeftError } from '../resources/errors.js';
import { nameSchema, portSchema } from '../resources/names.js';
import { isApplianceBundle, requireBundleFolder, writeBundle } from '../runtime/bundle.js';
import { readState, stateText, writeIfChanged } from '../runtime/files.js';
import { type ClusterKeys, loadOrCreateClusterKeys } from '../runtime/pki.js';
import { applianceBundle, CLIENT_FILES, clientFiles, hostTemplateOf, layoutOf } from './bundles.js';
import type { ClusterInput } from './cluster-input.js';
import { readKeyFiles } from './key-files.js';

const KEYS_FILE = 'cluster-keys.json';
const SUMMARY_FILE = 'cluster.json';
/** No DC can have this name, and so no bundle. */
const KEY_FILES_FOLDER = 'key_files';

const summarySchema = z.object({
  layout: layoutSchema,
  /** The appliances' hosts. */
  hosts: z.array(z.object({ dc: nameSchema, name: nameSchema, address: z.ipv4(), port: portSchema })),
  hostTemplate: z.object({ settings: z.record(z.string(), z.unknown()), files: bundleSchema }),
});

export type ClusterFolder = z.output<typeof summarySchema> & { dir: string; keys: ClusterKeys };

export function hostsIn(file: ClusterFile): ClusterFolder['hosts'] {
  return file.dcs.map((dc) => ({ dc: dc.name, ...hostOf(dc), port: file.hosts.ports.service }));
}

function lostKeys(dir: string): WeftError {
  return new WeftError(
    'environment',
    `${join(dir, KEYS_FILE)} is missing: put it back from your copy. New keys would not open this cluster or its backups`,
  );
}

export async function readClusterFolder(dir: string): Promise<ClusterFolder> {
  const summary = await readState(join(dir, SUMMARY_FILE), summarySchema);
  if (!summary)
    throw new WeftError('environment', `${dir} is not a folder from "weft cluster init": it lacks ${SUMMARY_FILE}`);
  if (!existsSync(join(dir, KEYS_FILE))) throw lostKeys(dir);
  return { ...summary, dir, keys: await loadOrCreateClusterKeys(join(dir, KEYS_FILE)) };
}

/** Makes the keys once, and rewrites only what differs. Gives the DCs whose bundles changed. */
export async function writeClusterFolder(
  dir: string,
  input: ClusterInput,
  { newAppliances = false } = {},
): Promise<{ changed: string[]; existed: boolean }> {
  const { file } = input;
  const before = await readState(join(dir, SUMMARY_FILE), summarySchema);
  const holdsBundles = (await readdir(dir).catch(() => [])).some((name) => isApplianceBundle(join(dir, name)));
  if ((before || holdsBundles) && !existsSync(join(dir, KEYS_FILE))) throw lostKeys(dir);
  const inTheWay = existsSync(join(dir, KEYS_FILE))
    ? undefined
    : CLIENT_FILES.find((name) => existsSync(join(dir, name)));
  if (inTheWay)
    throw new WeftError('conflict', `${join(dir, inTheWay)} would be overwritten: choose a new or empty folder`);
  for (const { name } of file.dcs) await requireBundleFolder(join(dir, name));
  const keyFiles = await readKeyFiles(join(dir, KEY_FILES_FOLDER));
  const keys = await loadOrCreateClusterKeys(join(dir, KEYS_FILE));
  const layout = layoutOf(file, keys);
  const obstacle = before && !newAppliances && whyNotSameCluster(before.layout, layout);
  if (obstacle)
    throw new WeftError(
      'conflict',
      `${obstacle}, and running appliances cannot follow such a change. Nothing was written. If none has started yet, or you will restore a backup onto new ones, run "weft cluster init" with --new-appliances`,
    );
  const changed: string[] = [];
  for (const dc of file.dcs)
    if (await writeBundle(join(dir, dc.name), applianceBundle(input, dc, keys, keyFiles))) changed.push(dc.name);
  for (const [name, text] of Object.entries(clientFiles(input, keys)))
    await writeIfChanged(join(dir, name), text, 0o644);
  const hosts = hostsIn(file);
  await writeIfChanged(
    join(dir, SUMMARY_FILE),
    stateText({ layout, hosts, hostTemplate: hostTemplateOf(input, keys) }),
  );
  return { changed, existed: before !== undefined };
}
