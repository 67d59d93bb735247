import { applianceName } from '../resources/addressing.js';
import type { MicroVmNames } from './microvm-names.js';

export const TTL_SECONDS = 5;

interface Service {
  priority: number;
  weight: number;
  port: number;
  target: string;
}

export type ZoneRecord = { name: string } & (
  | { type: 'A' | 'AAAA'; address: string }
  | ({ type: 'SRV' } & Service)
  | { type: 'NS'; ns: string }
  | {
      type: 'SOA';
      primary: string;
      admin: string;
      serial: number;
      refresh: number;
      retry: number;
      expiration: number;
      minimum: number;
    }
);

export interface Appliance {
  dc: string;
  addresses: string[];
  healthy: boolean;
}

export interface Zone {
  name: string;
  serial: number;
  gatewayPort: number;
  appliances: readonly Appliance[];
  /** Undefined until this appliance has read the cluster's state. */
  microVms: MicroVmNames | undefined;
}

/** The records at a name. An empty list is a name that exists only because others lie under it. */
export type Lookup = ZoneRecord[] | 'no-such-name' | 'cannot-know';

function addressRecords(name: string, addresses: readonly string[]): ZoneRecord[] {
  return addresses.map((address) => ({ name, type: address.includes(':') ? 'AAAA' : 'A', address }));
}

export function soaOf({ name, serial, appliances }: Zone): ZoneRecord {
  const primary = applianceName(appliances[0]?.dc ?? '', name);
  const admin = `hostmaster.${name}`;
  return {
    name,
    type: 'SOA',
    primary,
    admin,
    serial,
    refresh: 3600,
    retry: 600,
    expiration: 86_400,
    minimum: TTL_SECONDS,
  };
}

function listed({ appliances }: Pick<Zone, 'appliances'>): readonly Appliance[] {
  const healthy = appliances.filter((appliance) => appliance.healthy);
  // A client can try a dead appliance and move on. It can do nothing with an empty answer.
  return healthy.length > 0 ? healthy : appliances;
}

/** What _weft._tcp holds. */
export function gatewaysIn(zone: Pick<Zone, 'name' | 'gatewayPort' | 'appliances'>): Service[] {
  return listed(zone).map(({ dc }) => ({
    priority: 0,
    weight: 33,
    port: zone.gatewayPort,
    target: applianceName(dc, zone.name),
  }));
}

/** Whether what is at a name depends on `Zone.microVms`. */
export function isAboutMicroVms(labels: readonly string[]): boolean {
  return labels.at(-1) === 'vm';
}

/** `labels` are those in front of the zone's name, in lower case. */
export function lookup(zone: Zone, labels: readonly string[]): Lookup {
  // A label may hold any byte, a dot too. None of ours does.
  if (labels.some((label) => label.includes('.'))) return 'no-such-name';
  const relative = labels.join('.');
  const name = relative ? `${relative}.${zone.name}` : zone.name;
  if (isAboutMicroVms(labels)) return zone.microVms ? lookupMicroVm(zone.microVms, name, labels) : 'cannot-know';
  switch (relative) {
    case '':
      return [
        soaOf(zone),
        ...zone.appliances.map(({ dc }): ZoneRecord => ({ name, type: 'NS', ns: applianceName(dc, zone.name) })),
      ];
    case '_tcp':
      return [];
    case '_weft._tcp':
      return gatewaysIn(zone).map((service) => ({ name, type: 'SRV', ...service }));
    case 'api':
      return listed(zone).flatMap(({ addresses }) => addressRecords(name, addresses));
  }
  const appliance = zone.appliances.find(({ dc }) => relative === `weft-${dc}`);
  return appliance ? addressRecords(name, appliance.addresses) : 'no-such-name';
}

function lookupMicroVm(names: MicroVmNames, name: string, labels: readonly string[]): Lookup {
  const [, project, vmName, protocol, service, further] = labels.toReversed();
  if (project === undefined) return names.isEmpty ? 'no-such-name' : [];
  if (vmName === undefined) return names.hasProject(project) ? [] : 'no-such-name';
  const place = names.placeOf(project, vmName);
  const address = place?.host && names.addressOf(place.host);
  if (!place || !address) return 'no-such-name';
  if (protocol === undefined) return addressRecords(name, [address]);
  if (protocol !== '_tcp' || place.ports.length === 0 || further !== undefined) return 'no-such-name';
  if (service === undefined) return [];
  const port = place.ports.find(({ guest }) => service === `_${guest}`);
  return port
    ? [{ name, type: 'SRV', priority: 0, weight: 1, port: port.host, target: name.split('.').slice(2).join('.') }]
    : 'no-such-name';
}
