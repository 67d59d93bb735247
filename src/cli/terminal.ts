import { plain } from '../resources/plain-text.js';

const CODES = { bold: 1, red: 31, green: 32, yellow: 33 };

export function shellWord(text: string): string {
  return /^[\w./-]+$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`;
}

export function paint(stream: NodeJS.WriteStream, style: keyof typeof CODES, text: string): string {
  return stream.isTTY && !process.env.NO_COLOR && process.env.TERM !== 'dumb'
    ? `\x1b[${CODES[style]}m${text}\x1b[0m`
    : text;
}

/** A line for the user that is not data. */
export function tell(message: string): void {
  console.error(plain(message));
}

/** Shows each step once. On a terminal, the detail of the current step is shown in place. */
export function progressLines(): (step: string, detail?: string) => void {
  let last = '';
  return (step, detail) => {
    const { stderr } = process;
    if (stderr.isTTY) stderr.write('\r\x1b[K');
    if (step !== last) tell(step);
    last = step;
    if (detail && stderr.isTTY) stderr.write(`  ${plain(detail)}\r`);
  };
}

/** Aborts on the first request to stop. Later ones are ignored, since npm passes on one Ctrl-C twice. */
export function stopSignal(): AbortSignal {
  const stop = new AbortController();
  for (const name of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.on(name, () => stop.abort());
  return stop.signal;
}

export function aborted(signal: AbortSignal): Promise<void> {
  return new Promise((resolve) => (signal.aborted ? resolve() : signal.addEventListener('abort', () => resolve())));
}
