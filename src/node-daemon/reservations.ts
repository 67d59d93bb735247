import { randomUUID } from 'node:crypto';
import type { ReplicaSlot } from './replica.js';

const EXPIRY_MS = 5000;

/** Slots that are kept for calls on their way. Each holds a slot, which bounds their number. */
export class Reservations {
  readonly #kept = new Map<string, { slot: ReplicaSlot; timer: NodeJS.Timeout }>();

  keep(slot: ReplicaSlot): string {
    const token = randomUUID();
    const { instance } = slot.replica.listed;
    this.#kept.set(token, { slot, timer: setTimeout(() => this.claim(instance, token)?.release(), EXPIRY_MS).unref() });
    return token;
  }

  claim(instance: string, token: string): ReplicaSlot | undefined {
    const kept = this.#kept.get(token);
    if (kept?.slot.replica.listed.instance !== instance) return undefined;
    this.#kept.delete(token);
    clearTimeout(kept.timer);
    return kept.slot;
  }
}
