import { WeftError } from '../resources/errors.js';
import type { GuestConfig } from '../resources/guest.js';
import type { OpenSession } from '../resources/session.js';
import { isAlive, type ProcessId } from '../runtime/processes.js';
import { pause } from '../runtime/waiting.js';
import {
  type Channel,
  connectChannel,
  type Fields,
  type GuestMessage,
  type InitState,
  initStateOf,
} from './channel.js';
import { Sessions } from './sessions.js';

const STEPS = ['waiting', 'running', 'ready', 'failed', 'exited'];

/** The conversation with one guest's init, over however many connections. */
export class InitLink {
  /** Undefined until the init has spoken. It only moves forward, so a guest cannot keep the cluster busy by changing its story. */
  state: InitState | undefined;
  configRevision: number | undefined;
  #config: GuestConfig | undefined;
  #channel: Channel | undefined;
  #sessions: Sessions | undefined;

  /** `setup` is sent when the init first asks, and then forgotten: it holds secrets. */
  constructor(
    private readonly dir: string,
    private setup: Fields | undefined,
    private readonly onChange: () => void,
  ) {}

  /** Returns when the process is gone, or `signal` aborts. It starts with `open`, since an init that has lost its connection is slow to see the next. */
  async keep(process: ProcessId, signal: AbortSignal, open?: Channel): Promise<void> {
    const hear = (message: GuestMessage): boolean => this.#hear(message);
    open?.greet(hear);
    signal.addEventListener('abort', () => this.#channel?.close());
    for (let attempt = 0; !signal.aborted && isAlive(process); attempt++) {
      this.#channel = attempt === 0 && open ? open : await connectChannel(this.dir, hear).catch(() => undefined);
      this.#sessions = this.#channel && new Sessions(this.#channel);
      if (signal.aborted) this.#channel?.close();
      if (this.state) this.#sendConfig();
      await this.#channel?.closed;
      this.#sessions = undefined;
      await pause(attempt < 200 ? 20 : 500, signal);
    }
  }

  send(verb: 'stop' | 'poweroff' | 'proceed'): void {
    this.setup = undefined;
    this.#channel?.send(verb);
  }

  configure(config: GuestConfig): void {
    if (config.revision <= (this.#config?.revision ?? 0)) return;
    this.#config = config;
    if (this.state) this.#sendConfig();
  }

  /** Also once the command has exited, for as long as the guest is up. Users go through `Guest.openSession`. */
  readonly openSession: OpenSession = (request, inputs, signal) => {
    if (this.#sessions && ['running', 'ready', 'exited'].includes(this.state?.say ?? ''))
      return this.#sessions.open(request, inputs, signal);
    return Promise.reject(new WeftError('conflict', 'the microVM is not running'));
  };

  #sendConfig(): void {
    const { revision, values } = this.#config ?? {};
    if (revision && values && revision !== this.configRevision)
      this.#channel?.send('config', 0, [revision, ...Object.entries(values).flat()]);
  }

  #hear(message: GuestMessage): boolean {
    if (message.stream !== 0) return this.#sessions?.hear(message) ?? false;
    if (message.verb === 'configured') {
      const revision = Number(message.payload);
      if (revision !== this.#config?.revision || revision === this.configRevision) return false;
      this.configRevision = revision;
    } else {
      const state = initStateOf(message);
      if (!state || STEPS.indexOf(state.say) <= STEPS.indexOf(this.state?.say ?? '')) return false;
      if (!this.state) this.#sendConfig();
      if (state.say === 'waiting' && this.setup) this.#channel?.send('run', 0, this.setup);
      this.setup = undefined;
      this.state = state;
    }
    this.onChange();
    return true;
  }
}
