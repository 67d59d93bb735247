import { z } from 'zod';

export const DNS_LABEL = /^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$/;

export const nameSchema = z
  .string()
  .regex(DNS_LABEL, 'must be a DNS label: up to 63 of a-z, 0-9 and "-", with no "-" at either end');

export const zoneSchema = z
  .string()
  .overwrite((zone) => zone.toLowerCase().replace(/\.$/, ''))
  // The longest name in the zone, _65535._tcp.NAME.PROJECT.vm, takes 143 of a name's 253 characters.
  .max(110)
  .refine((zone) => zone.split('.').every((label) => DNS_LABEL.test(label)), 'must be a DNS name like weft.internal');

export const portSchema = z.int().min(1).max(65535);

export const urlPathSchema = z
  .string()
  .max(1024)
  .regex(/^\/[!-~]*$/, 'must be a URL path such as /run, with no space');

export const addressSchema = z.union([z.ipv4(), z.ipv6()], { error: 'must be an IPv4 or IPv6 address' });

export const timeSchema = z.iso
  .datetime({ offset: true, error: 'must be a time such as 2030-01-31T00:00:00Z' })
  .max(40);

/** Those who can read the record can read this, so a key that was pasted along with it is refused. */
export const caSchema = z
  .string()
  .max(65_536)
  .includes('BEGIN CERTIFICATE', 'must be a certificate in PEM')
  .refine((text) => !text.includes('PRIVATE KEY'), 'must hold certificates only, and no private key')
  .optional()
  .describe("Trusted beside the system's CAs.");

/** One line of text, safe to show anywhere. */
export function lineSchema(maxLength: number): z.ZodString {
  return z
    .string()
    .max(maxLength)
    .refine((text) => !/\p{Cc}/u.test(text), 'must not hold control characters');
}

// In Unicode mode \p{Cs} matches only half of a surrogate pair, which UTF-8 cannot carry to the guest.
export const guestTextSchema = z
  .string()
  .refine((text) => !/[\0\p{Cs}]/u.test(text), 'must be valid text with no NUL character');

export const variableSchema = z.string().regex(/^[A-Za-z_]\w*$/, 'must be a variable name such as LOG_LEVEL');

export const guestPathSchema = lineSchema(1024).refine(
  (path) => /^(\/[^/\p{Cs}]+)+$/u.test(path) && !/\/\.\.?(\/|$)/.test(path),
  'must be an absolute path such as /data, with no "." or ".." and no "/" at its end',
);

/** A key of a secret or of a config. It may become a file's name. */
export const keySchema = z
  .string()
  .regex(/^\w[\w.-]{0,127}$/, 'must be up to 128 of A-Z, a-z, 0-9 and "_.-", and not begin with "." or "-"');

export function jsonBytes(value: unknown): number {
  return new TextEncoder().encode(JSON.stringify(value)).length;
}

export const valuesSchema = z
  .record(keySchema, guestTextSchema)
  .refine((values) => Object.keys(values).length <= 256, 'holds more than 256 keys')
  .refine((values) => jsonBytes(values) <= 64 * 1024, 'is larger than 64Ki');

export const labelsSchema = z
  .record(
    z.string().regex(/^[A-Za-z0-9][\w./-]{0,127}$/, 'must be up to 128 of A-Z, a-z, 0-9 and "_./-"'),
    lineSchema(256),
  )
  .refine((labels) => Object.keys(labels).length <= 64, 'holds more than 64 labels');
