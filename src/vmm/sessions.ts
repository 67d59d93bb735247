// The host's half of images/init/sessions.c.
import { randomInt } from 'node:crypto';
import { WeftError } from '../resources/errors.js';
import type { Exec, OpenSession, SessionInput, SessionOutput } from '../resources/session.js';
import { Notifier } from '../runtime/waiting.js';
import { type Channel, type Fields, type GuestMessage, printable } from './channel.js';

const WINDOW_BYTES = 128 * 1024;
const PIECE_BYTES = 16 * 1024;
const MESSAGE_COST = 512;
const MOST_SESSIONS = 128;
const OPEN_TIMEOUT_MS = 20_000;
const HOUR_MS = 3_600_000;

function execFields({ command, env = {}, user, workdir, terminal, builtin }: Exec): Fields {
  return [
    ...command.flatMap((arg) => ['arg', arg]),
    ...Object.entries(env).flatMap((pair) => ['env', pair.join('=')]),
    ...(user ? ['user', user] : []),
    ...(workdir ? ['workdir', workdir] : []),
    ...(terminal ? ['terminal', terminal.rows, terminal.columns] : []),
    ...(builtin ? ['builtin'] : []),
  ];
}

/** One from Node's pool would keep all of that pool's 8Ki alive. */
function ownBuffer(payload: string): Buffer {
  return Buffer.alloc(payload.length, payload, 'latin1');
}

class Session {
  readonly #changed = new Notifier();
  readonly #queue: SessionOutput[] = [];
  #state: 'opening' | 'open' | 'over' = 'opening';
  #failure: WeftError | undefined;
  #unreadBytes = 0;
  #unconfirmedBytes = 0;
  #halfClosed = false;

  constructor(
    private readonly send: (verb: string, payload?: Fields | Uint8Array) => void,
    private readonly onOver: () => void,
  ) {}

  end(failure?: WeftError): void {
    if (this.#state === 'over') return;
    this.#state = 'over';
    this.#failure = failure;
    this.send('close');
    this.onOver();
    this.#changed.notify();
  }

  hear({ verb, payload }: GuestMessage): boolean {
    const count = /^\d{1,9}$/.test(payload) ? Number(payload) : -1;
    if (verb === 'opened' && this.#state === 'opening') this.#state = 'open';
    else if (verb === 'refused') this.end(new WeftError('conflict', `the guest refused: ${printable(payload)}`));
    else if (verb === 'credit' && count > 0 && count <= this.#unconfirmedBytes) this.#unconfirmedBytes -= count;
    else if (verb === 'eof' && !this.#halfClosed) {
      this.#halfClosed = true;
      this.#queue.push({ eof: true });
    } else if (verb === 'exit' && count >= 0 && count < 256) {
      this.#queue.push({ exitCode: count });
      this.end();
    } else if ((verb === 'out' || verb === 'err') && payload) {
      this.#unreadBytes += payload.length + MESSAGE_COST;
      this.#queue.push({ [verb === 'out' ? 'stdout' : 'stderr']: ownBuffer(payload) });
      if (this.#unreadBytes > WINDOW_BYTES + PIECE_BYTES + MESSAGE_COST)
        this.end(new WeftError('conflict', 'the guest sent more than it was asked for'));
    } else return false;
    this.#changed.notify();
    return true;
  }

  async opened(): Promise<void> {
    if (!(await this.#changed.until(() => this.#state !== 'opening', OPEN_TIMEOUT_MS)))
      this.end(new WeftError('conflict', 'the guest does not answer'));
    if (this.#failure) throw this.#failure;
  }

  async feed(inputs: AsyncIterable<SessionInput>): Promise<void> {
    const hasRoom = (): boolean => this.#state === 'over' || this.#unconfirmedBytes + PIECE_BYTES <= WINDOW_BYTES;
    for await (const { data = new Uint8Array(), eof, resize } of inputs) {
      for (let at = 0; at < data.length && this.#state !== 'over'; at += PIECE_BYTES) {
        while (!hasRoom()) await this.#changed.until(hasRoom, HOUR_MS);
        const piece = data.subarray(at, at + PIECE_BYTES);
        this.#unconfirmedBytes += piece.length;
        this.send('in', piece);
      }
      if (this.#state === 'over') continue;
      if (resize) this.send('resize', [resize.rows, resize.columns]);
      if (eof) this.send('eof');
    }
  }

  async *outputs(): AsyncGenerator<SessionOutput> {
    let readBytes = 0;
    while (this.#queue.length > 0 || this.#state !== 'over') {
      await this.#changed.until(() => this.#queue.length > 0 || this.#state === 'over', HOUR_MS);
      for (const output of this.#queue.splice(0)) {
        yield output;
        const bytes = output.stdout ?? output.stderr;
        if (bytes) readBytes += bytes.length + MESSAGE_COST;
        if (readBytes < WINDOW_BYTES / 4) continue;
        this.#unreadBytes -= readBytes;
        this.send('credit', [readBytes]);
        readBytes = 0;
      }
    }
    if (this.#failure) throw this.#failure;
  }
}

/** The sessions on one connection to a guest's init. */
export class Sessions {
  readonly #open = new Map<number, Session>();
  /** Random, so that what the guest still sends for an earlier daemon matches nothing. */
  #nextStream = randomInt(1, 2 ** 30);

  constructor(private readonly channel: Channel) {
    void channel.closed.then(() => {
      for (const session of this.#open.values()) session.end(new WeftError('conflict', 'the guest has stopped'));
    });
  }

  hear(message: GuestMessage): boolean {
    return this.#open.get(message.stream)?.hear(message) ?? false;
  }

  readonly open: OpenSession = async ({ exec, port = 0 }, inputs, signal) => {
    signal.throwIfAborted();
    if (this.#open.size >= MOST_SESSIONS)
      throw new WeftError('too_many_requests', `the microVM has ${MOST_SESSIONS} sessions open already`);
    const stream = this.#nextStream++;
    const hangUp = (): void => session.end(new WeftError('conflict', 'the caller hung up'));
    const session = new Session(
      (verb, payload) => this.channel.send(verb, stream, payload),
      () => {
        this.#open.delete(stream);
        signal.removeEventListener('abort', hangUp);
      },
    );
    this.#open.set(stream, session);
    signal.addEventListener('abort', hangUp);
    this.channel.send(exec ? 'exec' : 'connect', stream, exec ? execFields(exec) : [port]);
    await session.opened();
    session.feed(inputs).catch(hangUp);
    return session.outputs();
  };
}
