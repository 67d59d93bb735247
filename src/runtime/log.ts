import { type Logger, pino } from 'pino';

export type Log = Logger;

/** One JSON object a line, on stderr. `copy` gets each too. */
export function createLog(level: string, fields: Record<string, string>, copy?: (line: string) => void): Log {
  const stderr = pino.destination({ fd: 2, sync: true });
  const write = (line: string): void => {
    stderr.write(line);
    copy?.(line);
  };
  return pino(
    {
      level,
      base: fields,
      timestamp: pino.stdTimeFunctions.isoTime,
      formatters: { level: (label) => ({ level: label }) },
    },
    { write },
  );
}

const NOTABLE_PER_SECOND = 5;

export type CallLog = (
  notable: boolean,
  fields: { requestId: string | undefined; [name: string]: unknown },
  message: string,
) => void;

/** Logs calls at debug, and notable ones at info, but only a few each second, so that a flood does not bury the rest of the log. */
export function callLog(log: Log): CallLog {
  let second = { at: 0, lines: 0 };
  return (notable, fields, message) => {
    if (notable && performance.now() - second.at >= 1000) second = { at: performance.now(), lines: 0 };
    if (notable && second.lines++ < NOTABLE_PER_SECOND) log.info(fields, message);
    else log.debug(fields, message);
  };
}
