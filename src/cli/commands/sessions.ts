// The commands that reach into a running guest.
import { spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { realpath, stat } from 'node:fs/promises';
import { createServer, type Socket } from 'node:net';
import { basename, join, posix } from 'node:path';
import { PassThrough, type Writable } from 'node:stream';
import type { MicroVms } from '../../client/microvms.js';
import { hostPort } from '../../resources/addressing.js';
import { messageOf, WeftError } from '../../resources/errors.js';
import { plain } from '../../resources/plain-text.js';
import { type Exec, execSchema, type SessionInput } from '../../resources/session.js';
import { validate } from '../../resources/validation.js';
import { listen } from '../../runtime/listen.js';
import { assemble } from '../../runtime/teardown.js';
import type { Globals } from '../context.js';
import { packPath, unpackTo } from '../tar-files.js';
import { aborted, stopSignal, tell } from '../terminal.js';
import { openMicroVms } from './microvms.js';

async function* inputFrom(chunks: AsyncIterable<Uint8Array>): AsyncGenerator<SessionInput> {
  for await (const data of chunks) yield { data };
  yield { eof: true };
}

async function write(stream: Writable, data: string | Uint8Array, signal?: AbortSignal): Promise<void> {
  if (!stream.write(data)) await once(stream, 'drain', { signal });
}

/** Keys as they are typed, and the window's size when it changes. */
function keyboard(): AsyncIterable<SessionInput> {
  const { stdin, stdout } = process;
  const input = new PassThrough({ objectMode: true });
  stdin.setRawMode(true).on('data', (data: Buffer) => input.write({ data }));
  // Node's raw mode still turns each newline into two characters. Leaving raw mode undoes this too.
  spawnSync('stty', ['-opost'], { stdio: ['inherit', 'ignore', 'ignore'] });
  stdout.on('resize', () => input.write({ resize: { rows: stdout.rows, columns: stdout.columns } }));
  return input;
}

interface ExecOptions extends Globals, Pick<Exec, 'env' | 'user' | 'workdir' | 'builtin'> {
  tty?: boolean;
  stdin: boolean;
}

export async function exec(options: ExecOptions, name: string, command: string[]): Promise<void> {
  const { stdin, stdout, stderr } = process;
  const { user, workdir, builtin, tty = options.stdin && stdin.isTTY && stdout.isTTY } = options;
  const terminal = tty ? { rows: stdout.rows || 24, columns: stdout.columns || 80 } : undefined;
  const env = tty ? { TERM: process.env.TERM ?? 'xterm', ...options.env } : options.env;
  const request = validate(execSchema, { command, env, user, workdir, builtin, terminal });
  const microvms = await openMicroVms(options);
  const input = !options.stdin ? undefined : tty && stdin.isTTY ? keyboard() : inputFrom(stdin);
  const decoders = new Map([stdout, stderr].map((stream: Writable) => [stream, new TextDecoder()]));
  // Without a terminal in the guest, its escape sequences are not meant for this one.
  const show = (stream: NodeJS.WriteStream, bytes: Uint8Array): Promise<void> =>
    write(stream, stream.isTTY && !tty ? plain(decoders.get(stream)?.decode(bytes, { stream: true }) ?? '') : bytes);
  try {
    for await (const output of microvms.exec(name, request, { input })) {
      if (output.stdout) await show(stdout, output.stdout);
      if (output.stderr) await show(stderr, output.stderr);
      process.exitCode = output.exitCode;
    }
  } finally {
    if (stdin.isTTY && stdin.isRaw) stdin.setRawMode(false);
    stdin.destroy();
  }
}

/** The stdout of a tool of the built-in busybox, so that the image needs none. Throws if it fails. */
async function* runTool(
  microvms: MicroVms,
  name: string,
  exec: Exec,
  input?: AsyncIterable<SessionInput>,
): AsyncGenerator<Uint8Array> {
  let complaint = '';
  for await (const { stdout, stderr, exitCode } of microvms.exec(name, { ...exec, builtin: true }, { input })) {
    if (stdout) yield stdout;
    if (stderr) complaint = (complaint + Buffer.from(stderr)).slice(0, 2000);
    if (exitCode) throw new WeftError('conflict', `in ${name}: ${complaint.trim() || `exit code ${exitCode}`}`);
  }
}

/** Beside the target first, so that a copy which is cut off replaces nothing. Links cannot cross into a volume. */
const UNPACK_WHOLE = `cd -- "$0" && work=$(mktemp -d .weft-XXXXXX) || exit
trap 'rm -rf $work' EXIT; trap 'exit 129' HUP
chmod 755 $work; tar -x -o -C $work || exit
trap '' HUP; cp -alf "$work/$1" . 2>/dev/null || cp -af "$work/$1" .`;

export interface Place {
  microvm: string | undefined;
  path: string;
}

/** As with cp -r: into the target if that is a folder, and otherwise under its name. */
export async function copy(options: Globals & { user?: string }, from: Place, to: Place): Promise<void> {
  const microvms = await openMicroVms(options);
  const tool = (command: string[], input?: AsyncIterable<SessionInput>): AsyncIterable<Uint8Array> =>
    runTool(microvms, from.microvm ?? to.microvm ?? '', { command, user: options.user }, input);
  if (from.microvm) {
    const top = /(^|\/)\.{0,2}\/*$/.test(from.path.replace(/(?<=[^/])\/+$/, '')) ? '.' : posix.basename(from.path);
    const intoFolder = (await stat(to.path).catch(() => undefined))?.isDirectory();
    const tar = tool(['tar', '-c', '-C', top === '.' ? from.path : posix.dirname(from.path), '--', top]);
    return unpackTo(tar, top, intoFolder ? join(await realpath(to.path), top) : to.path);
  }
  const source = await realpath(from.path);
  let answer = '';
  for await (const bytes of tool(['sh', '-c', '[ ! -d "$0" ] || echo folder', to.path]))
    answer = (answer + Buffer.from(bytes)).slice(0, 9);
  if (!answer && to.path.endsWith('/'))
    throw new WeftError('not_found', `there is no folder ${to.path} in ${to.microvm}`);
  const [folder, name] = answer
    ? [to.path, basename(from.path).replace(/^\.\.$/, '.')]
    : [posix.dirname(to.path), posix.basename(to.path)];
  for await (const _ of tool(['sh', '-c', UNPACK_WHOLE, folder, name], inputFrom(packPath(source, name))));
}

export async function forwardPorts(
  options: Globals & { address: string },
  name: string,
  pairs: { local: number; guest: number }[],
): Promise<void> {
  const { address } = options;
  const microvms = await openMicroVms(options);
  await microvms.get(name);
  const relay = async (socket: Socket, port: number): Promise<void> => {
    const closed = new AbortController();
    socket.on('error', () => closed.abort());
    const input = inputFrom(socket.iterator({ destroyOnReturn: false }));
    try {
      for await (const { stdout, eof } of microvms.connect(name, port, {
        input,
        signal: AbortSignal.any([closed.signal, signal]),
      })) {
        if (stdout) await write(socket, stdout, closed.signal);
        if (eof) socket.end();
      }
      socket.destroySoon();
    } catch (error) {
      if (!closed.signal.aborted && !signal.aborted) tell(`port ${port}: ${messageOf(error)}`);
      socket.destroy();
    }
  };
  const signal = stopSignal();
  const forwarding = await assemble(async (teardown) => {
    for (const { local, guest } of pairs) {
      const server = createServer({ allowHalfOpen: true, noDelay: true }, (socket) => relay(socket, guest));
      teardown.add(await listen(server, 'port-forward', { address, port: local }));
      console.log(`${hostPort(address, Object(server.address()).port)} -> ${name}:${guest}`);
    }
    return {};
  });
  await aborted(signal);
  await forwarding.stop();
}
