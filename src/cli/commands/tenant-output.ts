import { once } from 'node:events';
import { plain } from '../../resources/plain-text.js';
import { tell } from '../terminal.js';

/** A terminal would obey a guest's escape sequences. A file or a pipe gets the bytes as they are. False if there were none. */
export async function printBytes(chunks: AsyncIterable<Uint8Array>): Promise<boolean> {
  const { stdout } = process;
  const decoder = new TextDecoder();
  let held = '';
  let shown = '\n';
  let hasBytes = false;
  for await (const chunk of chunks) {
    hasBytes ||= chunk.length > 0;
    if (stdout.isTTY) {
      // A carriage return is harmless only before a line feed, which may be in the next chunk.
      const text = held + decoder.decode(chunk, { stream: true });
      held = text.endsWith('\r') ? '\r' : '';
      const safe = plain(text.slice(0, text.length - held.length));
      shown = safe || shown;
      if (!stdout.write(safe)) await once(stdout, 'drain');
    } else if (!stdout.write(chunk)) await once(stdout, 'drain');
  }
  const rest = plain(held + decoder.decode());
  if (rest || !shown.endsWith('\n')) stdout.write(`${rest}\n`);
  return hasBytes;
}

/** The consoles of a function's or a model's replicas. It says so if there are none. */
export async function printReplicaLogs(
  { name, status }: { name: string; status: { replicas: number } },
  chunks: AsyncIterable<Uint8Array>,
): Promise<void> {
  if (status.replicas === 0) tell(`${name} has no replica now`);
  await printBytes(chunks);
}

/** The end of a guest's console, to follow a message. Empty if there is none. */
export function lastWords(lines: readonly string[] = []): string {
  return lines.length > 0 ? `\nLast console lines:\n  ${lines.join('\n  ')}` : '';
}
