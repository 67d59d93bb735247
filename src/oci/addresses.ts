import { BlockList, isIP } from 'node:net';
import { networkInterfaces } from 'node:os';

function rangesOf(family: 'ipv4' | 'ipv6', ranges: readonly string[]): BlockList {
  const list = new BlockList();
  for (const [network = '', bits] of ranges.map((range) => range.split('/'))) {
    list.addSubnet(network, Number(bits), family);
  }
  return list;
}

const INTERNAL_V4 = rangesOf('ipv4', [
  '0.0.0.0/8',
  '10.0.0.0/8',
  '100.64.0.0/10',
  '127.0.0.0/8',
  '169.254.0.0/16',
  '172.16.0.0/12',
  '192.0.0.0/24',
  '192.168.0.0/16',
  '198.18.0.0/15',
  '224.0.0.0/3',
]);

// All but global unicast, which covers the IPv4-mapped and NAT64 forms; then Teredo and 6to4, which wrap IPv4 too.
const INTERNAL_V6 = rangesOf('ipv6', ['::/3', '4000::/2', '8000::/1', '2001::/32', '2002::/16']);

/** Whether a tenant's reference must not lead to `address`. What is no address counts as internal. */
export function isInternal(address: string, ownAddresses: readonly string[]): boolean {
  const version = isIP(address);
  if (version === 0 || address.includes('%')) return true;
  const family = version === 4 ? 'ipv4' : 'ipv6';
  const own = new BlockList();
  for (const one of ownAddresses) if (isIP(one) === version) own.addAddress(one, family);
  return (version === 4 ? INTERNAL_V4 : INTERNAL_V6).check(address, family) || own.check(address, family);
}

/** A name that only has a meaning inside a network: one without a dot, or in a domain that is reserved for that. */
export function isInternalName(name: string): boolean {
  return /^[^.]*\.?$|\.(internal|local|localdomain|localhost|home\.arpa)\.?$/i.test(name);
}

export function ownAddresses(): string[] {
  return Object.values(networkInterfaces()).flatMap((entries = []) => entries.map(({ address }) => address));
}

/** Whether `url` is on the registry itself or on one of `otherHosts`, where a host without a port has them all. */
export function isListed(url: URL, registry: URL, otherHosts: readonly string[]): boolean {
  const endpoint = ({ hostname, port, protocol }: URL): string =>
    `${hostname}:${port || (protocol === 'https:' ? 443 : 80)}`;
  return (
    endpoint(url) === endpoint(registry) ||
    otherHosts.some((host) => [url.hostname, endpoint(url)].includes(host.toLowerCase()))
  );
}
