import { z } from 'zod';
import { addressSchema, portSchema } from './names.js';

/** Reads `ADDRESS`, `ADDRESS:PORT` or `[ADDRESS]:PORT`. */
export function splitDnsServer(text: string): { address: string; port: number } {
  const [, address = text, port = '53'] = /^\[(.+)\](?::(\d+))?$/.exec(text) ?? /^([\d.]+):(\d+)$/.exec(text) ?? [];
  return { address, port: Number(port) };
}

export const dnsServerSchema = z.string().refine((text) => {
  const { address, port } = splitDnsServer(text);
  return addressSchema.safeParse(address).success && portSchema.safeParse(port).success;
}, 'must be an address, with or without a port');
