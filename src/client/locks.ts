import { setTimeout as delay } from 'node:timers/promises';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import type { LockGrant, LockInfo } from '../resources/lock.js';
import { parseDuration } from '../resources/quantity.js';
import { segment } from './collection.js';
import type { CallOptions, Request, Transport } from './transport.js';

export interface AcquireOptions extends CallOptions {
  /** A duration. Default: "10s". */
  ttl?: string;
}

export interface HeldLock {
  /** Give it to whatever the lock protects, which should refuse a token lower than one that it has seen. */
  fencingToken: string;
  /** Aborts when the lease is refused, or when only a fifth of its time is left. Stop the work then. */
  lost: AbortSignal;
  /** How long the lock is certain to stay yours. */
  remainingMs(): number;
  release(): Promise<void>;
}

/** The locks of one project. */
export class Locks {
  readonly #path: string;

  constructor(
    private readonly transport: Transport,
    project: string,
  ) {
    this.#path = `/api/v1/projects/${segment('project', project)}/locks`;
  }

  async list({ signal }: CallOptions = {}): Promise<{ items: LockInfo[] }> {
    return this.transport.json({ method: 'GET', path: this.#path, signal });
  }

  /** Throws `lock_held`. Count the TTL from before this call, not from its return. */
  async acquire(name: string, { ttl, signal }: AcquireOptions = {}): Promise<LockGrant> {
    return this.#post(name, 'acquire', { ttl }, { signal });
  }

  /** Throws `lease_lost`. */
  async renew(name: string, lease: string, { signal }: CallOptions = {}): Promise<LockGrant> {
    return this.#post(name, 'renew', { lease }, { signal, repeatable: true });
  }

  /** Throws `lease_lost`. */
  async release(name: string, lease: string, { signal }: CallOptions = {}): Promise<void> {
    await this.#post(name, 'release', { lease }, { signal });
  }

  /** Acquires, and renews in the background until released or lost. */
  async hold(name: string, options: AcquireOptions = {}): Promise<HeldLock> {
    let sentAt = performance.now();
    const { lease, fencingToken, ttl } = await this.acquire(name, options);
    const ttlMs = parseDuration(ttl);
    // A gateway that is silent must be given up in time to try the other two.
    const silenceMs = Math.max(ttlMs / 5, 500);
    const renew = async (signal: AbortSignal | undefined): Promise<void> => {
      const at = performance.now();
      await this.#post(name, 'renew', { lease }, { signal, silenceMs, repeatable: true });
      sentAt = at;
    };
    const remainingMs = (): number => Math.max(0, sentAt + ttlMs - performance.now());
    // An acquire that rode out a failover has used up time that is better had back before the work starts.
    for (let tries = 0; remainingMs() < ttlMs * 0.6; tries++) {
      if (tries === 3)
        throw new WeftError(
          'lease_lost',
          `the cluster answers too slowly to hold the lock ${name} with a TTL of ${ttl}`,
        );
      await renew(options.signal);
    }

    const lost = new AbortController();
    const over = new AbortController();
    const lose = (why: string): void => {
      sentAt = why ? Number.NEGATIVE_INFINITY : sentAt;
      if (!over.signal.aborted)
        lost.abort(new WeftError('lease_lost', `lost the lock ${name}: ${why || 'it could not be renewed in time'}`));
      over.abort();
    };
    const sleep = (ms: number): Promise<void> => delay(ms, undefined, { signal: over.signal });
    const watchClock = async (): Promise<void> => {
      while (remainingMs() > ttlMs / 5) await sleep(remainingMs() - ttlMs / 5);
      lose('');
    };
    const keepRenewing = async (): Promise<void> => {
      for (;;) {
        await sleep(Math.max(50, remainingMs() - ttlMs * 0.85));
        await renew(over.signal).catch((error) => codeOf(error) === 'lease_lost' && lose(messageOf(error)));
      }
    };
    for (const task of [watchClock, keepRenewing]) task().catch(() => {});
    const release = async (): Promise<void> => {
      const signal = AbortSignal.timeout(Math.ceil(remainingMs()));
      over.abort();
      // A lease that cannot be released runs out.
      await this.release(name, lease, { signal }).catch(() => {});
      sentAt = Number.NEGATIVE_INFINITY;
    };
    return { fencingToken, lost: lost.signal, remainingMs, release };
  }

  #post<Body>(name: string, verb: string, body: object, options: Partial<Request>): Promise<Body> {
    return this.transport.json({
      method: 'POST',
      path: `${this.#path}/${segment('name', name)}/${verb}`,
      body,
      ...options,
    });
  }
}
