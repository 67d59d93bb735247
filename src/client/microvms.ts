import { type MicroVM, microVmKind } from '../resources/microvm.js';
import type { Exec, SessionOutput } from '../resources/session.js';
import { Collection, type WriteOptions } from './collection.js';
import { type LogOptions, readLogs } from './logs.js';
import { runSession, type SessionOptions } from './sessions.js';
import type { Transport } from './transport.js';

export interface StopOptions extends WriteOptions {
  /** Give it no grace time. */
  force?: boolean;
}

export class MicroVms extends Collection<typeof microVmKind> {
  constructor(transport: Transport, project: string) {
    super(transport, microVmKind, project);
  }

  async start(name: string, options: WriteOptions = {}): Promise<MicroVM> {
    return this.write('POST', `${this.pathOf(name)}/start`, {}, options);
  }

  async stop(name: string, options: StopOptions = {}): Promise<MicroVM> {
    return this.write('POST', `${this.pathOf(name)}/stop`, { force: options.force }, options);
  }

  async restart(name: string, options: StopOptions = {}): Promise<MicroVM> {
    return this.write('POST', `${this.pathOf(name)}/restart`, { force: options.force }, options);
  }

  override async delete(name: string, options: StopOptions = {}): Promise<void> {
    await this.write('DELETE', this.pathOf(name) + (options.force ? '?force=true' : ''), undefined, options);
  }

  /** Runs a program in the guest. The last output has its exit code. */
  exec(name: string, exec: Exec, options: SessionOptions = {}): AsyncGenerator<SessionOutput> {
    return runSession(this.transport, this.pathOf(name), 'exec', exec, options);
  }

  /** Opens a TCP connection to a port of the guest. What comes back is `stdout`. */
  connect(name: string, port: number, options: SessionOptions = {}): AsyncGenerator<SessionOutput> {
    return runSession(this.transport, this.pathOf(name), `connect?port=${port}`, undefined, options);
  }

  /** The console's bytes as the guest wrote them. They are a tenant's: do not hand them to a terminal as they are. */
  async *logs(name: string, { follow, tail, signal }: LogOptions = {}): AsyncGenerator<Uint8Array> {
    yield* readLogs(this.transport, { path: `${this.pathOf(name)}/logs`, query: { follow, tail }, signal });
  }
}
