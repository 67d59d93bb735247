import { existsSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { WeftClient } from '../client/weft-client.js';
import { hostPort } from '../resources/addressing.js';
import { defaultPorts } from '../resources/config.js';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import type { Host } from '../resources/host.js';
import { lockFolder } from '../runtime/file-lock.js';
import { packageFile, readIfPresent, writeAtomic, writeState } from '../runtime/files.js';
import { loadOrCreateClusterKeys, signAdminToken } from '../runtime/pki.js';
import { checkPort } from '../runtime/port-check.js';
import { supervise } from '../runtime/supervisor.js';
import { assemble, type Running, type Teardown } from '../runtime/teardown.js';
import { pause, startLoop } from '../runtime/waiting.js';
import type { FetchOptions } from '../toolchain/cache.js';
import { agentTools, hostTools, provide } from '../toolchain/tools.js';
import { stopAllGuests } from '../vmm/stop-all.js';
import { dnsServersOf, writeConfigs } from './configs.js';
import { startIssuer } from './issuer.js';
import {
  type DevDc,
  type DevProcess,
  type DevSettings,
  dcsOf,
  devPaths,
  holdFile,
  issuerOf,
  readSettings,
} from './layout.js';
import { clearLeftovers } from './leftovers.js';
import { devPorts } from './ports.js';
import { seedCluster } from './seed.js';
import { chooseSettings } from './settings.js';

const START_TIMEOUT_MS = 120_000;
const ADMIN_TOKEN_SECONDS = 7 * 86_400;

export interface DevOptions extends Partial<DevSettings> {
  dir: string;
  progress: NonNullable<FetchOptions['progress']>;
  /** Gives up starting. */
  signal: AbortSignal;
}

export interface DevCluster extends Running {
  dcs: (DevDc & { gateway: string })[];
  issuer: string;
  hosts: Host[];
}

/** Locks the folder, clears up after the last run, and checks that this one can start before anything is stored. */
async function claimFolder({ dir, progress, signal, ...given }: DevOptions, teardown: Teardown): Promise<DevSettings> {
  chooseSettings(dir, given, await readSettings(dir));
  teardown.add(await lockFolder(dir, 'weft dev', 'stop it, or give another --dir and --address'));
  const last = await readSettings(dir);
  const settings = chooseSettings(dir, given, last);
  if (last) await clearLeftovers(dir, last);
  if (last?.oidcIssuer && !settings.oidcIssuer)
    progress(`warning: without --oidc-issuer ${last.oidcIssuer}, the embedded issuer lets anyone in`);
  if (settings.allowEgress)
    progress(
      'warning: with --allow-egress, guests reach all that this machine can, its loopback and the embedded issuer included',
    );
  const stopGuests = async (): Promise<void> => {
    await Promise.all(
      dcsOf(dir, settings).map((dc) => stopAllGuests(dc.nodeDir, (error) => progress(messageOf(error)))),
    );
  };
  // Guests that a killed run left behind have its address and its egress.
  if (last && (last.address !== settings.address || last.allowEgress !== settings.allowEgress)) await stopGuests();
  for (const { what, protocol, ...endpoint } of devPorts(settings)) await checkPort(what, endpoint, protocol);
  await provide({ ...agentTools, ...hostTools }, { progress, signal });
  await writeState(devPaths(dir).settings, settings);
  teardown.defer(stopGuests);
  return settings;
}

async function lastWords(logFile: string): Promise<string> {
  const lines = (await readIfPresent(logFile))?.trim().split('\n') ?? [];
  return lines.length > 0 ? `\n${logFile} ends with:\n  ${lines.slice(-3).join('\n  ')}` : '';
}

/** Runs the real agent and node daemon as child processes, with an embedded issuer. Returns when all is ready. */
export function startDev(options: DevOptions): Promise<DevCluster> {
  const { dir, progress } = options;
  const paths = devPaths(dir);
  return assemble(async (teardown) => {
    const settings = await claimFolder(options, teardown);
    const dcs = dcsOf(dir, settings).map((dc) => ({
      ...dc,
      gateway: `https://${hostPort(dc.address, defaultPorts.gateway)}`,
    }));
    const keys = await loadOrCreateClusterKeys(paths.clusterKeys);
    await writeConfigs(dir, settings, keys);
    const adminToken = (): Promise<string> => signAdminToken(keys, 'dev-admin', ADMIN_TOKEN_SECONDS);
    const renewToken = async (): Promise<void> => writeAtomic(paths.adminToken, `${await adminToken()}\n`);
    const renewal = startLoop(renewToken, {
      everyMs: 600_000,
      signal: teardown.signal,
      onError: (error) => progress(messageOf(error)),
    });
    teardown.defer(() => renewal.done);
    if (!settings.oidcIssuer) teardown.add(await startIssuer(dir, settings));

    let crash: { message: string; logFile: string } | undefined;
    const startAll = async (name: DevProcess, args: (dc: DevDc) => string[]): Promise<void> => {
      const start = (dc: DevDc): Promise<Running> => {
        const isHeld = (): boolean => existsSync(holdFile(dc, name));
        const onExit = (how: string): void => {
          crash = { message: `the ${name} of DC ${dc.name} ${how}`, logFile: join(dc.dir, `${name}.log`) };
          progress(
            `${crash.message}; ${isHeld() ? 'it stays down until "weft dev revive"' : `starting it again (see ${crash.logFile})`}`,
          );
        };
        const command = [process.execPath, packageFile('bin/weft.js'), ...args(dc)];
        return supervise({ name, dir: dc.dir, command, graceMs: 10_000, isHeld, onExit });
      };
      const children = await Promise.all(dcs.map(start));
      teardown.defer(() => Promise.all(children.map((child) => child.stop())));
    };

    const deadline = performance.now() + START_TIMEOUT_MS;
    const waitFor = async <Result>(
      what: string,
      logName: string,
      check: () => Promise<Result | false>,
    ): Promise<Result> => {
      for (;;) {
        options.signal.throwIfAborted();
        const result = await check().catch((error) =>
          codeOf(error) === 'unavailable' ? false : Promise.reject(error),
        );
        if (result !== false) return result;
        const timedOut = { message: `${what} did not come up in time`, logFile: join(dir, 'a', logName) };
        const failure = crash ?? (performance.now() > deadline ? timedOut : undefined);
        if (failure) throw new WeftError('environment', failure.message + (await lastWords(failure.logFile)));
        await pause(50, options.signal);
      }
    };

    progress(`Starting ${dcs.length === 1 ? 'the appliance' : 'three appliances'}`);
    await startAll('agent', (dc) => ['agent', '--config', join(dc.dir, 'agent.yaml')]);
    const connection = { ca: keys.agentsCa.cert, token: adminToken };
    for (const dc of dcs) {
      const gateway = new WeftClient({ ...connection, servers: [dc.gateway], timeoutMs: 300 });
      const allHealthy = async (): Promise<boolean> =>
        (await gateway.cluster()).members.every(({ healthy }) => healthy);
      await waitFor('the appliance', 'etcd.log', allHealthy).finally(() => gateway.close());
    }
    const client = new WeftClient({ ...connection, dnsServers: dnsServersOf(dcs) });
    teardown.defer(() => client.close());
    await seedCluster(client, dcs, options.signal);

    const since = new Date().toISOString();
    await startAll('node', (dc) => ['node', 'run', '--config', join(dc.dir, 'node.yaml'), '--dir', dc.nodeDir]);
    const hosts = await waitFor('the host', 'node.log', async () => {
      const found = await Promise.all(dcs.map(({ host }) => client.hosts.get(host)));
      return found.every(({ status }) => status.phase === 'Ready' && (status.startedAt ?? '') >= since) && found;
    });

    const summary = {
      ca: paths.ca,
      config: paths.clientConfig,
      dcs: dcs.map(({ name, address, gateway }) => ({ name, address, gateway })),
    };
    await writeAtomic(paths.ready, `${JSON.stringify(summary, null, 2)}\n`, 0o644);
    teardown.defer(() => rm(paths.ready, { force: true }));
    return { dcs, hosts, issuer: issuerOf(settings) };
  });
}
