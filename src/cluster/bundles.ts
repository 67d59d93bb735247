// From the cluster file and the keys to every file that hosts, appliances and clients read. No I/O, and nothing random.

import { createHmac } from 'node:crypto';
import { rootCertificates } from 'node:tls';
import { isDeepStrictEqual } from 'node:util';
import { stringify } from 'yaml';
import { hostPort } from '../resources/addressing.js';
import { applianceGuest } from '../resources/appliance-image.js';
import { type ApplianceSpec, type Bundle, bundleFiles, KEY_FOLDER, type Layout } from '../resources/bundle.js';
import { blobStorageOf, type ClusterDc, type ClusterFile, hostOf } from '../resources/cluster-file.js';
import { agentConfigSchema, defaultPorts, nodeConfigSchema } from '../resources/config.js';
import { keyHashOf } from '../runtime/certificates.js';
import { stateText } from '../runtime/files.js';
import { isMapping } from '../runtime/loose-input.js';
import { type ClusterKeys, sharedPkiFiles } from '../runtime/pki.js';
import { sha256 } from '../runtime/secrets.js';
import type { ClusterInput } from './cluster-input.js';

/** Longer than the TTL in DNS, so that clients have moved on before an appliance stops. */
const DRAIN_TIME = '8s';

/** A host or an image of an earlier release refuses a setting that it does not know, so none is written without need. */
function withoutDefaults(settings: object, defaults: Record<string, unknown>): Record<string, unknown> {
  const entries = Object.entries(settings).flatMap(([name, value]): [string, unknown][] => {
    const usual = defaults[name];
    if (value === undefined || isDeepStrictEqual(value, usual)) return [];
    const hasOwnDefaults = isMapping(value) && isMapping(usual) && name !== 'publishedPorts';
    return [[name, hasOwnDefaults ? withoutDefaults(value, usual) : value]];
  });
  return Object.fromEntries(entries);
}

function yamlText(settings: object): string {
  return stringify({ version: 1, ...settings }, { lineWidth: 0, aliasDuplicateObjects: false });
}

export function layoutOf({ name, zone, ports, dcs }: ClusterFile, keys: ClusterKeys): Layout {
  return {
    cluster: name,
    keys: keyHashOf(keys.agentsCa.cert),
    zone,
    ports,
    dcs: dcs.map(({ name, address }) => ({ name, address })),
  };
}

function joinTokenOf(dc: ClusterDc, keys: ClusterKeys): string {
  return `weft-join-${createHmac('sha256', keys.adminKey)
    .update(`host ${hostOf(dc).name}`)
    .digest('base64url')}`;
}

function discoveryOf({ zone, dcs, ports }: ClusterFile): { zone: string; dnsServers: string[] } {
  return {
    zone,
    dnsServers: dcs.map(({ address }) => (ports.dns === defaultPorts.dns ? address : hostPort(address, ports.dns))),
  };
}

/** What any host's bundle has, but for its name, address and token. */
export interface HostTemplate {
  settings: Record<string, unknown>;
  files: Bundle;
}

export function hostTemplateOf(
  { file, trustedCas }: ClusterInput,
  keys: ClusterKeys,
  own: Partial<ClusterFile['hosts']> = {},
): HostTemplate {
  const defaults = nodeConfigSchema.parse({ name: 'a', address: '192.0.2.1', caFile: 'a' });
  return {
    settings: {
      ...discoveryOf(file),
      caFile: bundleFiles.ca,
      joinTokenFile: bundleFiles.joinToken,
      ...withoutDefaults(
        { ...file.hosts, ...own, proxy: file.proxy, trustedCaFile: trustedCas && bundleFiles.trustedCas },
        defaults,
      ),
    },
    files: { [bundleFiles.ca]: keys.agentsCa.cert, ...(trustedCas && { [bundleFiles.trustedCas]: trustedCas }) },
  };
}

export function hostBundle(
  { settings, files }: HostTemplate,
  host: { name: string; address: string },
  token: string,
): Bundle {
  return { ...files, [bundleFiles.node]: yamlText({ ...host, ...settings }), [bundleFiles.joinToken]: `${token}\n` };
}

function agentConfigOf(
  { file, tls, trustedCas }: ClusterInput,
  dc: ClusterDc,
  keys: ClusterKeys,
  keyFiles: Bundle,
): string {
  const { version, name, dcs, tls: _tls, trustedCaFile, resolvers, timeServers, appliance, hosts, ...settings } = file;
  const own = {
    dc: dc.name,
    dcs: dcs.map((each) => ({
      name: each.name,
      address: each.address,
      host: { name: hostOf(each).name, rack: each.host.rack, tokenHash: sha256(joinTokenOf(each, keys)) },
    })),
    dataDir: applianceGuest.dataDir,
    pkiDir: applianceGuest.configDir,
  };
  const defaults = agentConfigSchema.parse({ ...own, oidc: { issuer: 'https://none.invalid' } });
  return yamlText({
    ...own,
    ...(tls && { tlsCertFile: bundleFiles.tlsCert, tlsKeyFile: bundleFiles.tlsKey }),
    ...(trustedCas && { trustedCaFile: bundleFiles.trustedCas }),
    ...(Object.keys(keyFiles).length > 0 && { keyDir: KEY_FOLDER }),
    drainTime: DRAIN_TIME,
    nats: { storage: blobStorageOf(file) },
    ...withoutDefaults(settings, defaults),
  });
}

export function applianceBundle(input: ClusterInput, dc: ClusterDc, keys: ClusterKeys, keyFiles: Bundle = {}): Bundle {
  const { file, tls } = input;
  const { name, address, rack, ...own } = dc.host;
  const spec: ApplianceSpec = {
    layout: layoutOf(file, keys),
    dc: dc.name,
    address: dc.address,
    gatewayPort: file.ports.gateway,
    ...file.appliance,
    bridge: dc.bridge,
    resolvers: dc.resolvers ?? file.resolvers ?? [],
    timeServers: file.timeServers,
  };
  return {
    ...hostBundle(hostTemplateOf(input, keys, own), hostOf(dc), joinTokenOf(dc, keys)),
    ...sharedPkiFiles(keys),
    ...(tls && { [bundleFiles.tlsCert]: tls.cert, [bundleFiles.tlsKey]: tls.key }),
    ...keyFiles,
    [bundleFiles.agent]: agentConfigOf(input, dc, keys, keyFiles),
    [bundleFiles.appliance]: stateText(spec),
  };
}

const CLIENT_CONFIG = 'client.yaml';
const CLIENT_CAS = 'client-ca.pem';
export const CLIENT_FILES = [CLIENT_CONFIG, CLIENT_CAS, bundleFiles.ca];

/** None of these is secret. */
export function clientFiles({ file, tls, trustedCas = '' }: ClusterInput, keys: ClusterKeys): Bundle {
  const own = tls && (tls.ca ?? `${trustedCas}${rootCertificates.join('\n')}\n`);
  const caFile = own ? CLIENT_CAS : bundleFiles.ca;
  return {
    [caFile]: keys.agentsCa.cert + own,
    [bundleFiles.ca]: keys.agentsCa.cert,
    [CLIENT_CONFIG]: yamlText({ ...discoveryOf(file), caFile }),
  };
}
