import type { Socket } from 'node:net';

const AT_ONCE = 2;
const TURN_MS = 50;

/**
 * Spaces the connections to a guest with user networking. QEMU queues only two for a forwarded port, and takes from six
 * seconds to a minute to recover one that the guest's own queue had no room for.
 */
export class DialPace {
  /** Each holds a slot, which bounds their number. */
  readonly #waiting = new Map<Socket, () => void>();
  readonly #fresh = new Map<Socket, NodeJS.Timeout>();

  inTurn(socket: Socket, dial: () => void): void {
    this.#waiting.set(socket, dial);
    socket.once('close', () => this.passed(socket));
    this.#next();
  }

  /** The guest has accepted it, or has had time to. */
  passed(socket: Socket): void {
    clearTimeout(this.#fresh.get(socket));
    this.#fresh.delete(socket);
    this.#waiting.delete(socket);
    this.#next();
  }

  #next(): void {
    for (const [socket, dial] of this.#waiting) {
      if (this.#fresh.size >= AT_ONCE) return;
      this.#waiting.delete(socket);
      if (socket.destroyed) continue;
      this.#fresh.set(
        socket,
        setTimeout(() => this.passed(socket), TURN_MS),
      );
      dial();
    }
  }
}
