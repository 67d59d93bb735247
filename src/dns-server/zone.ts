import { isIPv6 } from 'node:net';
import type { State } from '../raft-view/state.js';
import { applianceName, DNS_LABEL } from '../resources/names.js';
import { hasDnsName } from '../resources/stored.js';

export const TTL_SECONDS = 5;

export type ZoneRecord = { name: string } & (
  | { type: 'A' | 'AAAA'; address: string }
  | { type: 'SRV'; priority: number; weight: number; port: number; target: string }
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
  state: State | undefined;
}

/** The records at a name. An empty list is a name that exists only because others lie under it. */
export type Lookup = ZoneRecord[] | 'no-such-name' | 'cannot-know';

function addressRecords(name: string, addresses: readonly string[]): ZoneRecord[] {
  return addresses.map((address) => ({ name, type: isIPv6(address) ? 'AAAA' : 'A', address }));
}

export function soaOf({ name, serial, appliances }: Zone): ZoneRecord {
  const primary = applianceName(appliances[0]?.dc ?? '', name);
  const timers = { refresh: 3600, retry: 600, expiration: 86_400, minimum: TTL_SECONDS };
  return { name, type: 'SOA', primary, admin: `hostmaster.${name}`, serial, ...timers };
}

/** `labels` are those in front of the zone's name, in lower case. */
export function lookup(zone: Zone, labels: readonly string[]): Lookup {
  // A label may hold any byte, a dot too. None of ours does.
  if (labels.some((label) => !DNS_LABEL.test(label.replace(/^_/, '')))) return 'no-such-name';
  const relative = labels.join('.');
  const name = [...labels, zone.name].join('.');
  const healthy = zone.appliances.filter((appliance) => appliance.healthy);
  // A client can try a dead appliance and move on. It can do nothing with an empty answer.
  const listed = healthy.length > 0 ? healthy : zone.appliances;
  switch (relative) {
    case '':
      return [
        soaOf(zone),
        ...zone.appliances.map(({ dc }): ZoneRecord => ({ name, type: 'NS', ns: applianceName(dc, zone.name) })),
      ];
    case '_tcp':
      return [];
    case '_weft._tcp':
      return listed.map(({ dc }) => ({
        name,
        type: 'SRV',
        priority: 0,
        weight: 33,
        port: zone.gatewayPort,
        target: applianceName(dc, zone.name),
      }));
    case 'api':
      return listed.flatMap(({ addresses }) => addressRecords(name, addresses));
  }
  if (labels.at(-1) === 'vm')
    return zone.state ? lookupMicroVm(zone.state, name, labels.toReversed().slice(1)) : 'cannot-know';
  const appliance = zone.appliances.find(({ dc }) => relative === `weft-${dc}`);
  return appliance ? addressRecords(name, appliance.addresses) : 'no-such-name';
}

function lookupMicroVm(state: State, name: string, [project, vmName, protocol, service, ...rest]: string[]): Lookup {
  if (project === undefined) return state.all('microvms').some(({ row }) => hasDnsName(row)) ? [] : 'no-such-name';
  if (vmName === undefined) return state.find('microvms', 'named', project).length > 0 ? [] : 'no-such-name';
  const vm = state.get('microvms', `${project}/${vmName}`)?.row;
  const claim = vm && hasDnsName(vm) ? vm.internal.claim : undefined;
  const address = claim && state.get('hosts', claim.host)?.row.status.address;
  if (!claim || !address) return 'no-such-name';
  if (protocol === undefined) return addressRecords(name, [address]);
  if (protocol !== '_tcp' || claim.ports.length === 0 || rest.length > 0) return 'no-such-name';
  if (service === undefined) return [];
  const port = claim.ports.find(({ guest }) => service === `_${guest}`);
  return port
    ? [{ name, type: 'SRV', priority: 0, weight: 1, port: port.host, target: name.split('.').slice(2).join('.') }]
    : 'no-such-name';
}
