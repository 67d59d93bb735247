import { existsSync } from 'node:fs';
import { Agent } from 'undici';
import { hostPort } from '../resources/addressing.js';
import { releaseName } from '../resources/appliance-image.js';
import { type ApplianceSpec, releaseId } from '../resources/bundle.js';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import { hasEnded } from '../resources/guest.js';
import type { Inventory } from '../resources/host.js';
import type { Log } from '../runtime/log.js';
import { isAlive } from '../runtime/processes.js';
import type { Running } from '../runtime/teardown.js';
import { type Loop, pause, startLoop } from '../runtime/waiting.js';
import type { Fields } from '../vmm/channel.js';
import { consoleTail } from '../vmm/console-log.js';
import { Guest } from '../vmm/guest.js';
import { type GuestRecord, readGuestRecord } from '../vmm/guest-record.js';
import { type Machine, releaseGuest } from '../vmm/launch.js';
import { type Attachment, attachmentOf, resolversOf } from './attachment.js';
import { bootAppliance, sizeOf } from './boot.js';
import { STOP_GRACE_MS } from './layout.js';
import { planAppliance, type Sighting } from './plan.js';
import type { Releases } from './releases.js';

/** Patient, because giving up on a slow appliance costs it another TLS handshake. */
const PROBE_MS = 20_000;
const MEND_EVERY_MS = 5000;
const BOOT_TIMEOUT_MS = 180_000;
/** A boot that lasts this long ends the backoff. */
const STEADY_MS = 120_000;

interface KeeperOptions {
  releases: Releases;
  machine: Machine;
  networkMode: 'bridge' | 'user';
  /** The agents' CA. */
  ca: string;
  /** A host that has joined has tenants, who must not wait for an appliance that cannot start. */
  joined: boolean;
  log: Log;
}

interface Watched {
  guest: Guest;
  attachment: Attachment;
  since: number;
  health: Sighting['health'];
  answeredAt?: number;
  /** Why the latest probe got no answer. */
  trouble?: string;
  stopping?: true;
}

/** Keeps this host's appliance running, with no word from any control plane. Stopping this leaves it running. */
export class ApplianceKeeper implements Running {
  readonly #stopping = new AbortController();
  readonly #dispatcher: Agent;
  readonly #bundle: string;
  readonly #loops: Loop[] = [];
  readonly #onError = (error: unknown): void =>
    this.options.log.error({ cause: messageOf(error) }, 'trouble with the appliance');
  #passes: Loop | undefined;
  #watched: Watched | undefined;

  private constructor(
    private readonly options: KeeperOptions,
    /** Of `#bundle`. The daemon starts anew when another is wanted. */
    private readonly spec: ApplianceSpec,
  ) {
    this.#bundle = options.releases.wanted.bundle;
    this.#dispatcher = new Agent({ connect: { ca: options.ca, timeout: PROBE_MS } });
  }

  /** Adopts the appliance, or boots it. On a new host it fails if QEMU cannot even be launched. */
  static async start(options: KeeperOptions): Promise<ApplianceKeeper> {
    const { releases, log } = options;
    const keeper = new ApplianceKeeper(options, await releases.specOf(releases.wanted));
    const record = await readGuestRecord(releases.paths.guest);
    if (record?.process && isAlive(record.process)) {
      const isCurrent = record.launch.image === releaseId(releases.current);
      keeper.#watch(record, keeper.#attachment(await releases.specOf(isCurrent ? releases.current : releases.wanted)));
      log.info('adopted the appliance');
    } else {
      await releaseGuest(releases.paths.guest, { ...options.machine, network: keeper.#attachment(keeper.spec) });
      const { outcome } = options.joined ? { outcome: undefined } : await keeper.#boot(undefined);
      if (outcome && !releases.trial)
        throw new WeftError('environment', `the appliance does not start: ${outcome.reason}`);
    }
    const { signal } = keeper.#stopping;
    const onError = keeper.#onError;
    keeper.#passes = startLoop(() => keeper.#pass(), { everyMs: 1000, signal, onError });
    keeper.#loops.push(
      keeper.#passes,
      startLoop(() => keeper.#probe(), { everyMs: 2000, signal, onError }),
      startLoop(() => keeper.#mend(), { everyMs: MEND_EVERY_MS, signal, onError }),
    );
    return keeper;
  }

  get ready(): boolean {
    const sighting = this.#watched && this.#sight(this.#watched);
    return sighting?.health === 'ready' && sighting.wanted && !sighting.ended;
  }

  /** For the host's inventory. */
  describe(): NonNullable<Inventory['appliance']> {
    const { guest } = this.#watched ?? {};
    return {
      dc: this.spec.dc,
      release: releaseName(this.options.releases.wanted.image),
      ...sizeOf(this.spec),
      running: this.#watched?.health !== 'silent' && guest?.state?.phase === 'running',
      ready: this.ready,
      instance: guest?.instance,
      restarts: guest?.record.restarts?.count,
    };
  }

  async stop(): Promise<void> {
    this.#stopping.abort();
    await this.#dispatcher.destroy();
    await Promise.all(this.#loops.map(({ done }) => done));
    this.#watched?.guest.detach();
  }

  #attachment(spec: ApplianceSpec): Attachment {
    const { networkMode, releases, machine } = this.options;
    return attachmentOf(spec, networkMode, releases.paths.home, machine.tools);
  }

  #watch(record: GuestRecord, attachment: Attachment, launched?: { setup: Fields | undefined }): void {
    const { releases, machine, log } = this.options;
    const guest = new Guest(releases.paths.guest, record, {
      adopted: !launched,
      setup: launched?.setup,
      bootTimeoutMs: BOOT_TIMEOUT_MS,
      release: () => releaseGuest(releases.paths.guest, { ...machine, network: attachment }),
      onChange: () => {},
      onEnd: ({ phase, reason, exitCode, console }) => {
        log.warn({ phase, reason, exitCode, console: console?.slice(-3) }, 'the appliance ended');
        this.#passes?.wake();
      },
      onError: this.#onError,
    });
    guest.done.catch(this.#onError);
    this.#watched = { guest, attachment, since: performance.now(), health: 'silent' };
  }

  async #boot(restarts: GuestRecord['restarts']): Promise<GuestRecord> {
    const { releases, machine, log } = this.options;
    const { wanted } = releases;
    const attachment = this.#attachment(this.spec);
    if (!attachment.bindsPorts && (await resolversOf(this.spec)).length === 0)
      log.warn(
        'this host has no resolver that the appliance can reach, so it can look up no name: set resolvers in the cluster file',
      );
    const blank = !existsSync(releases.paths.dataDisk);
    log.info(
      { dc: this.spec.dc, release: releaseName(wanted.image) },
      `booting the appliance${blank ? ' on a blank disk' : ''}`,
    );
    const { record, setup } = await bootAppliance(releases, wanted, machine, attachment, restarts);
    this.#watch(record, attachment, { setup });
    return record;
  }

  async #probe(): Promise<void> {
    const watched = this.#watched;
    if (!watched) return;
    const { address, gatewayPort } = this.spec;
    const request = { origin: `https://${hostPort(address, gatewayPort)}`, path: '/readyz', method: 'GET' };
    const status = await this.#dispatcher
      .request({ ...request, signal: AbortSignal.timeout(PROBE_MS) })
      .then(({ statusCode, body }) => body.dump().then(() => statusCode))
      .catch((error) => {
        const trouble = messageOf(error);
        // Being refused is part of every boot.
        if (trouble !== watched.trouble && codeOf(error) !== 'ECONNREFUSED' && !this.#stopping.signal.aborted)
          this.options.log.warn({ cause: trouble }, 'no answer from the appliance');
        watched.trouble = trouble;
        return undefined;
      });
    const health = status === undefined ? 'silent' : status === 200 ? 'ready' : 'alive';
    if (health === 'ready' && watched.health !== 'ready')
      this.options.log.info(
        { seconds: Math.round((performance.now() - watched.since) / 1000) },
        'the appliance is ready',
      );
    watched.health = health;
    if (status) watched.answeredAt = performance.now();
    this.#passes?.wake();
  }

  #sight({ guest: { state, record }, since, health, answeredAt }: Watched): Sighting {
    const over = state && hasEnded(state);
    return {
      wanted: record.launch.image === releaseId(this.options.releases.wanted),
      ended: over ? state.phase === 'stopped' || (state.reason ?? `it exited with code ${state.exitCode}`) : false,
      ageMs: performance.now() - since,
      health,
      silentMs: answeredAt && performance.now() - answeredAt,
    };
  }

  async #pass(): Promise<void> {
    const { releases, log } = this.options;
    const { signal } = this.#stopping;
    const watched = this.#watched;

    if (releases.wanted.bundle !== this.#bundle) return;
    const sighting = watched && this.#sight(watched);
    const step = planAppliance(sighting, releases.trial);
    if (step.act === 'keep-trial') await releases.endTrial();
    if (step.act === 'stop' && watched && !watched.stopping) {
      watched.stopping = true;
      log.warn({ why: step.why }, 'restarting the appliance');
      watched.guest.stop(STOP_GRACE_MS);
    }
    if (step.act === 'roll-back') {
      const { lines } = await consoleTail(releases.paths.guest, watched?.guest.record.consoleOffset ?? 0);
      log.error({ why: step.why }, 'rolling the appliance back');
      await releases.endTrial([step.why, ...lines.slice(-5)].join('\n  '));
    }
    if (step.act !== 'boot') return;
    const { count = 0, inARow = 0 } = watched?.guest.record.restarts ?? {};
    const crashed = sighting?.wanted && sighting.ageMs < STEADY_MS;
    if (crashed) await pause(Math.min(30_000, 250 * 2 ** inARow), signal);
    if (signal.aborted) return;
    const restarts = sighting?.wanted ? { count: count + 1, inARow: crashed ? inARow + 1 : 0 } : undefined;
    await this.#boot(restarts).catch(async (error) => {
      await releases.endTrial(messageOf(error));
      throw error;
    });
  }

  async #mend(): Promise<void> {
    const { guest, attachment } = this.#watched ?? {};
    if (guest?.state?.phase === 'running' && (await attachment?.mend?.()))
      this.options.log.warn("another program removed the appliance's address translation, which is now back");
  }
}
