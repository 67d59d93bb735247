import { existsSync } from 'node:fs';
import { mkdir, rename, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { z } from 'zod';
import type { AgentConfig } from '../resources/config.js';
import { WeftError } from '../resources/errors.js';
import { readState, syncPath, writeState } from '../runtime/files.js';
import { randomId } from '../runtime/secrets.js';
import { type Founders, foundersSchema } from './membership-plan.js';
import { hasClusteredStore } from './nats-store.js';
import { type Identity, readIdentity } from './wal-identity.js';

const stateSchema = z.object({
  dc: z.string(),
  diskId: z.string(),
  founders: foundersSchema.optional(),
  /** Whether etcd has had data here. */
  used: z.boolean(),
  /** The DCs that were last known to vote. */
  voters: z.array(z.string()),
});

type DiskState = z.output<typeof stateSchema>;

const stateFile = (dataDir: string): string => join(dataDir, 'disk.json');

function blankState(dc: string): DiskState {
  return { dc, diskId: randomId(), used: false, voters: [] };
}

/** Throws unless the config lists every one of `voters`. */
export function requireListed({ dcs }: AgentConfig, voters: readonly string[]): void {
  const names = dcs.map(({ name }) => name);
  if (voters.every((voter) => names.includes(voter))) return;
  throw new WeftError(
    'environment',
    `the config lists the DCs ${names.join(', ')}, but this cluster's members are ${voters.join(', ')}: list them all. A cluster cannot shrink or rename a DC; to do that, restore a backup into a new one`,
  );
}

/** What a data folder is to its cluster: blank, a founder's, or a member's. */
export class Disk {
  readonly etcdDir: string;
  #state: DiskState;
  #identity: Identity | undefined;

  private constructor(
    private readonly dataDir: string,
    state: DiskState,
    identity: Identity | undefined,
  ) {
    this.etcdDir = join(dataDir, 'etcd');
    this.#state = state;
    this.#identity = identity;
  }

  /** Changes nothing. It throws if this release, or this config, must not run on the folder. */
  static async read(config: AgentConfig): Promise<Disk> {
    const { dataDir, dc, dcs } = config;
    const saved = await readState(stateFile(dataDir), stateSchema);
    const identity = await readIdentity(join(dataDir, 'etcd'));
    if (!identity) {
      const { founders = {} } = saved ?? {};
      const sameDcs = Object.keys(founders).length === dcs.length && dcs.every(({ name }) => name in founders);
      // A founder makes etcd's folder before it saves its decision, so without the folder its data may have been lost.
      const intact =
        saved?.dc === dc && !saved.used && (!saved.founders || (sameDcs && existsSync(join(dataDir, 'etcd'))));
      return new Disk(dataDir, intact ? saved : blankState(dc), undefined);
    }
    const state = saved ?? blankState(dc);
    if (state.dc !== dc)
      throw new WeftError('environment', `${dataDir} holds the data of DC ${state.dc}, but the config is for DC ${dc}`);
    if (state.voters.length === 0 && dcs.length === 1 && hasClusteredStore(dataDir))
      requireListed(config, [dc, 'two more']);
    requireListed(config, state.voters);
    return new Disk(dataDir, { ...state, used: true }, identity);
  }

  get state(): Readonly<DiskState> {
    return this.#state;
  }

  /** Undefined while etcd has no data here. */
  get identity(): Identity | undefined {
    return this.#identity;
  }

  /** Whether etcd's data has gone since this was opened. */
  get vanished(): boolean {
    return this.#identity !== undefined && !existsSync(join(this.etcdDir, 'member', 'wal'));
  }

  async save(changes: Partial<DiskState> = {}): Promise<void> {
    const state = { ...this.#state, ...changes };
    await writeState(stateFile(this.dataDir), state);
    this.#state = state;
  }

  async found(founders: Founders): Promise<void> {
    await mkdir(this.etcdDir, { recursive: true, mode: 0o700 });
    await this.save({ founders, voters: Object.keys(founders) });
  }

  /** Takes note once a new member has written its first data. */
  async noticeData(): Promise<void> {
    if (this.#identity) return;
    const identity = await readIdentity(this.etcdDir);
    if (identity) await this.save({ used: true });
    this.#identity = identity;
  }

  /** Makes the disk blank. The last data that was set aside is kept, for an operator to look at. */
  async setAside(): Promise<void> {
    const aside = `${this.etcdDir}.removed`;
    if (existsSync(this.etcdDir)) {
      await rm(aside, { recursive: true, force: true });
      await rename(this.etcdDir, aside);
      await syncPath(this.dataDir);
    }
    await this.save({ ...blankState(this.#state.dc), founders: undefined });
    this.#identity = undefined;
  }
}
