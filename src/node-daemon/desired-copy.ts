import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { messageOf } from '../resources/errors.js';
import { type Assignment, type DesiredState, desiredStateSchema } from '../resources/guest.js';
import { readState, writeState } from '../runtime/files.js';
import type { Log } from '../runtime/log.js';
import { removeVolume } from '../vmm/volumes.js';

/** This host's copy of its desired state, which is on disk before anything acts on it. */
export class DesiredCopy {
  #applied: DesiredState | undefined;
  #received: DesiredState | undefined;
  readonly #file: string;

  constructor(
    private readonly nodeDir: string,
    private readonly log: Log,
  ) {
    this.#file = join(nodeDir, 'desired.json');
  }

  async load(): Promise<void> {
    this.#received = await readState(this.#file, desiredStateSchema);
    if (this.#received) await this.#apply(this.#received);
  }

  /** What to act and report on. Undefined while this host knows of no desired state. */
  get applied(): Assignment[] | undefined {
    return this.#applied?.assignments;
  }

  /** The keys of the snapshots that `applied` goes with. */
  get snapshots(): string[] {
    return this.#applied?.snapshots ?? [];
  }

  /** Perhaps not on disk yet. */
  get latest(): Assignment[] {
    return this.#received?.assignments ?? [];
  }

  /** Of `latest`. 0 while there is none. */
  get revision(): number {
    return this.#received?.revision ?? 0;
  }

  /** A state older than one already taken is ignored: it comes from an agent that lags. */
  receive(desired: DesiredState): void {
    if (desired.revision > this.revision) this.#received = desired;
  }

  async catchUp(): Promise<void> {
    const received = this.#received;
    if (!received || received === this.#applied) return;
    // So that a restart cannot launch what was reported as stopped. With no copy, it launches nothing.
    await writeState(this.#file, received).catch(async (error) => {
      this.log.error({ cause: messageOf(error) }, 'cannot save the desired state');
      await rm(this.#file, { force: true });
    });
    await this.#apply(received);
  }

  async #apply(desired: DesiredState): Promise<void> {
    // First, since from then on they are reported as removed.
    for (const { uid, volume, remove } of desired.assignments)
      if (volume && remove) await removeVolume(this.nodeDir, uid);
    this.#applied = desired;
  }
}
