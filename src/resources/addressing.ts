// The names and addresses by which the parts reach each other. It needs no schema, so a thread can load it quickly.

export const DEFAULT_ZONE = 'weft.internal';

export function serviceName(zone: string): string {
  return `_weft._tcp.${zone}`;
}

export function applianceName(dc: string, zone: string): string {
  return `weft-${dc}.${zone}`;
}

/** The name in a host's certificate. It is never looked up. */
export function hostCertificateName(host: string): string {
  return `${host}.host.weft.invalid`;
}

/** `127.0.0.1:80` or `[::1]:80`. */
export function hostPort(address: string, port: number): string {
  return address.includes(':') ? `[${address}]:${port}` : `${address}:${port}`;
}

export function isLoopback(host: string): boolean {
  return /^127(\.\d{1,3}){3}$/.test(host) || ['::1', '[::1]', 'localhost'].includes(host);
}
