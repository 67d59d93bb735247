import { type Logger, pino } from 'pino';

export type Log = Logger;

/** One JSON object a line, on stderr. */
export function createLog(level: string, fields: Record<string, string>): Log {
  return pino(
    {
      level,
      base: fields,
      timestamp: pino.stdTimeFunctions.isoTime,
      formatters: { level: (label) => ({ level: label }) },
    },
    pino.destination({ fd: 2, sync: true }),
  );
}
