// The host's half of the protocol with images/init/. A guest may outlive the release that booted it, so each line
// starts with a version. Stream 0 is the guest itself, and every other is a session.
//
//   host to guest   0: hello | run STEP... | resume STEP... | config REVISION KEY VALUE... | proceed | stop | poweroff
//                   N: exec FIELD... | connect PORT | in BYTES | eof | resize ROWS COLUMNS | credit COUNT | close
//   guest to host   0: waiting | running | ready | exited CODE | failed REASON | configured REVISION | resumed
//                   N: opened | refused REASON | out BYTES | err BYTES | eof | credit COUNT | exit CODE
import { connectLines } from './line-socket.js';
import { guestFiles } from './qemu-args.js';

export type Fields = readonly (string | number)[];

export interface GuestMessage {
  verb: string;
  stream: number;
  /** Bytes, as Latin-1. */
  payload: string;
}

/** Says whether it wanted the message. */
type Listener = (message: GuestMessage) => boolean;

export interface Channel {
  /** Asks the init for its state. From now on `hear` gets the messages. */
  greet(hear: Listener): void;
  send(verb: string, stream?: number, payload?: Fields | Uint8Array): void;
  close(): void;
  closed: Promise<void>;
}

export type InitState =
  { say: 'waiting' | 'running' | 'ready' } | { say: 'exited'; code: number } | { say: 'failed'; reason: string };

export function printable(payload: string): string {
  return payload.slice(0, 400).replace(/[^ -~]/g, '?');
}

/** The guest is not trusted, so anything else is ignored. */
export function initStateOf({ verb: say, payload }: GuestMessage): InitState | undefined {
  if (say === 'waiting' || say === 'running' || say === 'ready') return { say };
  if (say === 'exited' && /^\d{1,3}$/.test(payload)) return { say, code: Number(payload) };
  return say === 'failed' ? { say, reason: printable(payload) } : undefined;
}

function encode(verb: string, stream: number, payload: Fields | Uint8Array): string {
  // An image's config may hold a NUL, which would end its field early and begin another.
  const bytes =
    payload instanceof Uint8Array
      ? Buffer.from(payload)
      : Buffer.from(payload.map((field) => `${String(field).replaceAll('\0', '')}\0`).join(''));
  const escaped = bytes.toString('latin1').replaceAll('\\', '\\\\').replaceAll('\n', '\\n');
  // The leading newline ends any half line that an earlier daemon left.
  return `\nweft1 ${verb} ${stream} ${bytes.length} ${escaped}`;
}

function decode(line: string): GuestMessage | undefined {
  const [header, verb = '', stream, length] = /^weft1 ([a-z]{1,15}) (\d{1,10}) (\d{1,5}) /.exec(line) ?? [];
  if (!header) return undefined;
  const payload = line.slice(header.length).replace(/\\([\\n])/g, (_, char) => (char === 'n' ? '\n' : char));
  return payload.length === Number(length) ? { verb, stream: Number(stream), payload } : undefined;
}

/** Connects to the init of the guest in `dir`, and says nothing yet. */
export async function openChannel(dir: string, first: Listener = () => false): Promise<Channel> {
  let listener = first;
  const socket = await connectLines(dir, guestFiles.channel, (line) => {
    const message = decode(line);
    return message !== undefined && listener(message);
  });
  const send: Channel['send'] = (verb, stream = 0, payload = []) => socket.send(encode(verb, stream, payload));
  const greet = (hear: Listener): void => {
    listener = hear;
    send('hello');
  };
  return { ...socket, send, greet };
}

/** Connects to the init of the guest in `dir`, and asks for its state. */
export async function connectChannel(dir: string, hear: Listener): Promise<Channel> {
  const channel = await openChannel(dir, hear);
  channel.greet(hear);
  return channel;
}
