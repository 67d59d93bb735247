/** This network, loopback, link-local with its metadata services, and multicast. */
export const RESERVED_RANGES = ['0.0.0.0/8', '127.0.0.0/8', '169.254.0.0/16', '224.0.0.0/3'];

/** A block of IPv4 addresses, as numbers. */
export interface Range {
  first: number;
  last: number;
  prefixLength: number;
}

export function addressNumber(address: string): number {
  return address.split('.').reduce((sum, byte) => sum * 256 + Number(byte), 0);
}

export function addressText(address: number): string {
  return [24, 16, 8, 0].map((shift) => (address >>> shift) & 0xff).join('.');
}

/** Reads `10.0.0.0/8`, or one address. */
export function rangeOf(text: string): Range {
  const [address = '', prefixLength = '32'] = text.split('/');
  const size = 2 ** (32 - Number(prefixLength));
  const first = Math.floor(addressNumber(address) / size) * size;
  return { first, last: first + size - 1, prefixLength: Number(prefixLength) };
}

export function overlaps(one: Range, other: Range): boolean {
  return one.first <= other.last && other.first <= one.last;
}

export function isReserved(range: string): boolean {
  const { first, last } = rangeOf(range);
  return RESERVED_RANGES.map(rangeOf).some((reserved) => reserved.first <= first && last <= reserved.last);
}
