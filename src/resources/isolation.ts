// The parts of a node's config that keep guests apart from each other and from the host.
import { z } from 'zod';
import { dnsServerSchema } from './dns-servers.js';
import { addressText, isReserved, overlaps, RESERVED_RANGES, rangeOf } from './ipv4.js';
import { size } from './quantity.js';

const rangeSchema = z
  .cidrv4({ error: 'must be an IPv4 range like 10.20.0.0/16', abort: true })
  .refine((text) => text.startsWith(`${addressText(rangeOf(text).first)}/`), 'has bits set beyond its prefix');

export const networkConfigSchema = z.strictObject({
  mode: z.enum(['auto', 'bridge', 'user']).default('auto'),
  // A link's name holds 15 characters, and a tap's is this and five more.
  bridge: z
    .string()
    .regex(/^[a-z][a-z0-9]{0,9}$/, 'must be up to 10 of a-z and 0-9, and start with a letter')
    .default('weft0'),
  subnet: rangeSchema
    .refine((text) => /\/(1[6-9]|2\d|30)$/.test(text), 'must have a prefix of 16 to 30 bits')
    .refine(
      (text) => !RESERVED_RANGES.some((range) => overlaps(rangeOf(range), rangeOf(text))),
      'must not be loopback, link-local or multicast',
    )
    .default('10.213.0.0/20'),
  allow: z
    .array(
      rangeSchema.refine((text) => !isReserved(text), 'is loopback, link-local or multicast, which are always closed'),
    )
    .max(256)
    .default([]),
  deny: z.array(rangeSchema).max(256).default([]),
  dnsServers: z.array(dnsServerSchema).min(1).max(8).optional(),
  egress: z.boolean().optional(),
});

export type NetworkConfig = z.output<typeof networkConfigSchema>;

/** The most process ids that Linux has. A QEMU's user id is `firstUid` plus its process id. */
const UID_COUNT = 2 ** 22;

export const confinementConfigSchema = z.strictObject({
  required: z.boolean().default(true),
  // The default lies above what systemd gives to containers, and below 2^31, which some programs read as negative.
  firstUid: z
    .int()
    .min(65_536)
    .max(2 ** 31 - 1 - UID_COUNT)
    .default(1_900_000_000),
  cgroup: z
    .string()
    .regex(/^(\/\w[\w.@-]*)+$/, 'must be a cgroup path like /weft')
    .optional(),
  memoryOverhead: size('64Mi', '64Gi').default('256Mi'),
});

export type ConfinementConfig = z.output<typeof confinementConfigSchema>;
