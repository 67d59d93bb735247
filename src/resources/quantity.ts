import { z } from 'zod';
import { quote } from './errors.js';

export const MiB = 2 ** 20;
export const GiB = 2 ** 30;

const PREFIXES = ['K', 'M', 'G', 'T', 'P'];

/** Bytes in `256Gi`, `256 GiB` or `256gi` (binary), or in `256G` or `256GB` (decimal). NaN for anything else. */
export function parseSize(text: string): number {
  const match = /^\s*(\d+(?:\.\d+)?)\s*(?:([KMGTP])(i)?B?|B)\s*$/i.exec(text);
  if (!match) return Number.NaN;
  const power = PREFIXES.indexOf(match[2]?.toUpperCase() ?? '') + 1;
  const bytes = Math.round(Number(match[1]) * (match[3] ? 1024 : 1000) ** power);
  return Number.isSafeInteger(bytes) ? bytes : Number.NaN;
}

/** The shortest exact spelling, which `parseSize` reads back. */
export function formatSize(bytes: number): string {
  let best = `${bytes}B`;
  if (bytes === 0) return best;
  PREFIXES.forEach((prefix, index) => {
    for (const [base, unit] of [[1000, prefix] as const, [1024, `${prefix}i`] as const]) {
      const count = bytes / base ** (index + 1);
      if (Number.isInteger(count) && count < Number.parseInt(best, 10)) best = `${count}${unit}`;
    }
  });
  return best;
}

/** For people: to the nearest Ki, or Mi. */
export function roundSize(bytes: number): string {
  if (bytes >= 10 * GiB) return `${Number((bytes / GiB).toFixed(1))}Gi`;
  return bytes >= MiB ? `${Math.round(bytes / MiB)}Mi` : `${Math.ceil(bytes / 1024)}Ki`;
}

const DURATION_UNITS: Record<string, number> = { ms: 1, s: 1000, m: 60_000, h: 3_600_000, d: 86_400_000 };

/** Milliseconds in `500ms`, `10s`, `1h30m` or `7d`. NaN for anything else. */
export function parseDuration(text: string): number {
  const compact = text.replaceAll(' ', '');
  if (!/^(\d+(\.\d+)?(ms|s|m|h|d))+$/.test(compact)) return Number.NaN;
  let total = 0;
  for (const [, count, unit] of compact.matchAll(/([\d.]+)(ms|s|m|h|d)/g)) {
    total += Number(count) * (DURATION_UNITS[unit ?? ''] ?? Number.NaN);
  }
  return Math.round(total);
}

function quantity(parse: (text: string) => number, what: string, min: string, max: string): z.ZodString {
  return z
    .string({ error: ({ input }) => (input === undefined ? undefined : `needs a unit: give ${what}`) })
    .check(({ value, issues }) => {
      const amount = value.length > 40 ? Number.NaN : parse(value);
      if (amount >= parse(min) && amount <= parse(max)) return;
      const bare = /^\s*[\d.]+\s*$/.test(value);
      const message = bare
        ? `needs a unit: give ${what}`
        : `${quote(value)} is not ${Number.isNaN(amount) ? what : `between ${min} and ${max}`}`;
      issues.push({ code: 'custom', input: value, message });
    });
}

/** A size, which is stored in its shortest spelling. */
export function size(min = '0B', max = '1Pi'): z.ZodString {
  return quantity(parseSize, 'a size such as 512Mi or 256Gi', min, max)
    .overwrite((text) => (Number.isNaN(parseSize(text)) ? text : formatSize(parseSize(text))))
    .describe(`A size from ${min} to ${max}. Ki, Mi, Gi and Ti are binary; K, M, G and T are decimal.`);
}

export function duration(min: string, max: string): z.ZodString {
  return quantity(parseDuration, 'a duration such as 10s or 5m', min, max).describe(
    `A duration from ${min} to ${max}, in ms, s, m, h or d.`,
  );
}
