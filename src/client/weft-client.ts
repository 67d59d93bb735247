import { flavorKind } from '../resources/flavor.js';
import { holdKind } from '../resources/hold.js';
import type { AuditPage } from '../resources/journal.js';
import type { Applied, ManifestInput, Plan } from '../resources/manifest.js';
import type { Caller, Capacity, Cluster, WellKnown } from '../resources/messages.js';
import { peerKind } from '../resources/peer.js';
import { powerBudgetKind } from '../resources/power-budget.js';
import { projectKind } from '../resources/project.js';
import { registryKind } from '../resources/registry.js';
import { ruleKind } from '../resources/rule.js';
import { secretKind } from '../resources/secret.js';
import type { UsageReport } from '../resources/usage-report.js';
import { userKind } from '../resources/user.js';
import { volumeKind } from '../resources/volume.js';
import { ApiKeys } from './api-keys.js';
import { Backups } from './backups.js';
import { Collection, lookupMs, segment } from './collection.js';
import { Functions } from './functions.js';
import { Hosts } from './hosts.js';
import { Images } from './images.js';
import { type AuditOptions, Events, readAudit } from './journal.js';
import { Locks } from './locks.js';
import { MicroVms } from './microvms.js';
import { Models } from './models.js';
import { Tasks } from './tasks.js';
import { type CallOptions, type ClientOptions, Transport } from './transport.js';
import { readUsage, type UsageOptions } from './usage.js';

const MS_PER_RECORD = 10;

/** A typed client for one cluster. It finds the gateways, moves on when one fails, and reads its own writes. */
export class WeftClient {
  readonly projects: Collection<typeof projectKind>;
  readonly users: Collection<typeof userKind>;
  readonly flavors: Collection<typeof flavorKind>;
  readonly hosts: Hosts;
  readonly registries: Collection<typeof registryKind>;
  readonly peers: Collection<typeof peerKind>;
  readonly holds: Collection<typeof holdKind>;
  readonly powerBudgets: Collection<typeof powerBudgetKind>;
  readonly backups: Backups;
  readonly events: Events;
  readonly #transport: Transport;

  constructor(options: ClientOptions = {}) {
    this.#transport = new Transport(options);
    this.projects = new Collection(this.#transport, projectKind);
    this.users = new Collection(this.#transport, userKind);
    this.flavors = new Collection(this.#transport, flavorKind);
    this.hosts = new Hosts(this.#transport);
    this.holds = new Collection(this.#transport, holdKind);
    this.powerBudgets = new Collection(this.#transport, powerBudgetKind);
    this.backups = new Backups(this.#transport);
    this.events = new Events(this.#transport);
    this.registries = new Collection(this.#transport, registryKind);
    this.peers = new Collection(this.#transport, peerKind);
  }

  microvms(project: string): MicroVms {
    return new MicroVms(this.#transport, project);
  }

  functions(project: string): Functions {
    return new Functions(this.#transport, project);
  }

  tasks(project: string): Tasks {
    return new Tasks(this.#transport, project);
  }

  models(project: string): Models {
    return new Models(this.#transport, project);
  }

  apiKeys(project: string): ApiKeys {
    return new ApiKeys(this.#transport, project);
  }

  rules(project: string): Collection<typeof ruleKind> {
    return new Collection(this.#transport, ruleKind, project);
  }

  images(project: string): Images {
    return new Images(this.#transport, project);
  }

  /** `archive` is what `helm package` writes. The answer is for a spec's `chart`, within ten minutes. */
  async uploadChart(project: string, archive: Uint8Array, { signal }: CallOptions = {}): Promise<string> {
    async function* open(): AsyncGenerator<Uint8Array> {
      yield archive;
    }
    const path = `/api/v1/projects/${segment('project', project)}/charts`;
    const upload = { type: 'application/gzip', open };
    return (await this.#transport.json<{ digest: string }>({ method: 'POST', path, upload, repeatable: true, signal }))
      .digest;
  }

  secrets(project: string): Collection<typeof secretKind> {
    return new Collection(this.#transport, secretKind, project);
  }

  volumes(project: string): Collection<typeof volumeKind> {
    return new Collection(this.#transport, volumeKind, project);
  }

  /** Creates or replaces many records. MicroVMs that name one rule, or with `together` all, are placed all or none. */
  apply(
    records: readonly ManifestInput[],
    { dryRun, together, signal }: CallOptions & { dryRun?: boolean; together?: boolean } = {},
  ): Promise<Applied> {
    return this.#transport.json({
      method: 'POST',
      path: '/api/v1/apply',
      body: { records, dryRun, together },
      signal,
      extraMs: records.length * MS_PER_RECORD + lookupMs(records),
    });
  }

  /** Where the microVMs among `records` would go now. */
  plan(records: readonly ManifestInput[], { signal }: CallOptions = {}): Promise<Plan> {
    return this.#transport.json({
      method: 'POST',
      path: '/api/v1/plan',
      body: { records },
      signal,
      repeatable: true,
      extraMs: records.length * MS_PER_RECORD + lookupMs(records),
    });
  }

  async capacity(project: string, { signal }: CallOptions = {}): Promise<Capacity> {
    return this.#transport.json({
      method: 'GET',
      path: `/api/v1/projects/${segment('project', project)}/capacity`,
      signal,
    });
  }

  /** The requests, tokens and GPU time of models. */
  usage(options?: UsageOptions): Promise<UsageReport> {
    return readUsage(this.#transport, options);
  }

  /** Who tried to change what, at any gateway. */
  audit(options?: AuditOptions): Promise<AuditPage> {
    return readAudit(this.#transport, options);
  }

  locks(project: string): Locks {
    return new Locks(this.#transport, project);
  }

  whoami({ signal }: CallOptions = {}): Promise<Caller> {
    return this.#transport.json({ method: 'GET', path: '/api/v1/whoami', signal });
  }

  cluster({ signal }: CallOptions = {}): Promise<Cluster> {
    return this.#transport.json({ method: 'GET', path: '/api/v1/cluster', signal });
  }

  /** How to sign in. It needs no token. */
  wellKnown({ signal }: CallOptions = {}): Promise<WellKnown> {
    return this.#transport.json({ method: 'GET', path: '/.well-known/weft', anonymous: true, signal });
  }

  /** Closes its connections. Idle ones do not keep a program from exiting. */
  close(): Promise<void> {
    return this.#transport.close();
  }
}
