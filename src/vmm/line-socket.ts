import { once } from 'node:events';
import { open } from 'node:fs/promises';
import { connect, type Socket } from 'node:net';

const MAX_LINE_BYTES = 64 * 1024;
const MAX_UNSENT_BYTES = 64 * 1024 * 1024;
const BUSY_BYTES = 4096;

interface LineSocket {
  /** Lines are bytes, as Latin-1. */
  send(line: string): void;
  close(): void;
  closed: Promise<void>;
}

/** Connects to a socket in `dir` that speaks in lines. The other end may be hostile: memory is bounded, and it is slowed down if it sends much that `onLine` did not want. */
export async function connectLines(dir: string, name: string, onLine: (line: string) => boolean): Promise<LineSocket> {
  // A socket's path holds 107 bytes, so go through the open folder.
  const folder = await open(dir, 'r');
  const socket: Socket = connect(`/proc/self/fd/${folder.fd}/${name}`);
  const closed = new Promise<void>((resolve) => socket.once('close', () => resolve()));
  await once(socket, 'connect').finally(() => folder.close());
  let rest = '';
  let unwanted = 0;
  socket.on('error', () => {}).setEncoding('latin1');
  socket.on('data', (text: string) => {
    const lines = (rest + text).split('\n');
    rest = lines.pop() ?? '';
    if (rest.length > MAX_LINE_BYTES) lines.push(rest);
    if (rest.length > MAX_LINE_BYTES) rest = '';
    for (const line of lines) unwanted = Math.max(0, unwanted + (onLine(line) ? -2 : line.length + 1));
    if (unwanted < BUSY_BYTES) return;
    unwanted = 0;
    socket.pause();
    setTimeout(() => socket.resume(), 100).unref();
  });
  return {
    send: (line) => void (socket.writableLength < MAX_UNSENT_BYTES && socket.write(`${line}\n`, 'latin1')),
    close: () => socket.destroy(),
    closed,
  };
}
