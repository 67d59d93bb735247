import { z } from 'zod';

const PERIODS_MS: Record<string, number> = { S: 1000, M: 60_000, H: 3_600_000, D: 86_400_000 };

export const rateSchema = z
  .string()
  .regex(/^[1-9]\d{0,8}-[SMHD](,[1-9]\d{0,8}-[SMHD]){0,3}$/, 'must be calls per S, M, H or D, such as 10-S,500-H');

export const tokenRateSchema = z
  .string()
  .regex(/^[1-9]\d{0,11}-[SMHD](,[1-9]\d{0,11}-[SMHD]){0,3}$/, 'must be tokens per S, M, H or D, such as 90000-M');

export interface Rate {
  calls: number;
  periodMs: number;
}

/** `text` has passed `rateSchema`. All of its rates hold at once. */
export function parseRates(text: string): Rate[] {
  return text
    .split(',')
    .map((rate) => ({ calls: Number.parseInt(rate, 10), periodMs: PERIODS_MS[rate.slice(-1)] ?? 0 }));
}
