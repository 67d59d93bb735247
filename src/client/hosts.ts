import { hostKind } from '../resources/host.js';
import type { JoinToken } from '../resources/messages.js';
import { Collection, type WriteOptions } from './collection.js';
import type { Transport } from './transport.js';

export class Hosts extends Collection<typeof hostKind> {
  constructor(transport: Transport) {
    super(transport, hostKind);
  }

  /** `ttl` is a duration such as "1h", which is the default. */
  async createJoinToken(name: string, { ttl, ...options }: WriteOptions & { ttl?: string } = {}): Promise<JoinToken> {
    return this.write('POST', `${this.pathOf(name)}/token`, { ttl }, options);
  }
}
