import { type Host, hostKind } from '../resources/host.js';
import type { Drain, JoinToken, StrayGuest } from '../resources/messages.js';
import { Collection, type WriteOptions } from './collection.js';
import type { CallOptions, Transport } from './transport.js';

export class Hosts extends Collection<typeof hostKind> {
  constructor(transport: Transport) {
    super(transport, hostKind);
  }

  /** With `force`, even one that has microVMs: for a machine that is gone for good. */
  override async delete(name: string, { force, ...options }: WriteOptions & { force?: boolean } = {}): Promise<void> {
    await this.write('DELETE', this.pathOf(name) + (force ? '?force=true' : ''), undefined, options);
  }

  async cordon(name: string, options: WriteOptions = {}): Promise<Host> {
    return this.write('POST', `${this.pathOf(name)}/cordon`, {}, options);
  }

  async uncordon(name: string, options: WriteOptions = {}): Promise<Host> {
    return this.write('POST', `${this.pathOf(name)}/uncordon`, {}, options);
  }

  /** Starts a drain. `drainStatus` tells how far it is. */
  async drain(name: string, options: WriteOptions = {}): Promise<Host> {
    return this.write('POST', `${this.pathOf(name)}/drain`, {}, options);
  }

  async drainStatus(name: string, { signal }: CallOptions = {}): Promise<Drain> {
    return this.transport.json({ method: 'GET', path: `${this.pathOf(name)}/drain`, signal });
  }

  /** The guests on it that a new or restored cluster has no record of. */
  async strays(name: string, { signal }: CallOptions = {}): Promise<StrayGuest[]> {
    const path = `${this.pathOf(name)}/strays`;
    return (await this.transport.json<{ items: StrayGuest[] }>({ method: 'GET', path, signal })).items;
  }

  /** Stops a stray, and deletes its scratch disk. */
  async discardStray(name: string, id: string, options: WriteOptions = {}): Promise<void> {
    await this.write('POST', `${this.pathOf(name)}/discard`, { id }, options);
  }

  /** `ttl` is a duration such as "1h", which is the default. */
  async createJoinToken(name: string, { ttl, ...options }: WriteOptions & { ttl?: string } = {}): Promise<JoinToken> {
    return this.write('POST', `${this.pathOf(name)}/token`, { ttl }, options);
  }
}
