import { createReadStream } from 'node:fs';
import { stat } from 'node:fs/promises';
import { basename, dirname, join } from 'node:path';
import type { Hosts } from '../../client/hosts.js';
import { codeOf, listSome, messageOf, WeftError } from '../../resources/errors.js';
import type { UpgradeState } from '../../resources/fleet.js';
import type { Host } from '../../resources/host.js';
import { parseDuration } from '../../resources/quantity.js';
import { sha256OfFile } from '../../runtime/appliance-image.js';
import { readIfPresent } from '../../runtime/files.js';
import { hostPackage } from '../../runtime/host-package.js';
import { pause } from '../../runtime/waiting.js';
import { type Globals, openContext } from '../context.js';
import { print, printTable } from '../output.js';
import { progressLines, tell } from '../terminal.js';

/** After a trial's own time, for the release before to come back. */
const WAY_BACK_MS = 90_000;

interface Choice extends Globals {
  all?: boolean;
  label?: Record<string, string>;
  timeout: string;
}

/** `path` is the archive, or the image's folder. Without `sha256`, the SHA256SUMS beside the archive gives it. */
async function checkedPackage(path: string, sha256: string | undefined): Promise<{ file: string; sha256: string }> {
  const file = (await stat(path).catch(() => undefined))?.isDirectory() ? join(path, hostPackage.archive) : path;
  const found = await sha256OfFile(file).catch((error) => {
    throw new WeftError('invalid', `cannot read ${file}: ${messageOf(error)}`);
  });
  const sums = (await readIfPresent(join(dirname(file), hostPackage.checksums))) ?? '';
  const wanted =
    sha256 ??
    sums
      .split('\n')
      .find((line) => line.slice(66) === basename(file))
      ?.slice(0, 64);
  if (!wanted) throw new WeftError('invalid', `no ${hostPackage.checksums} beside ${file} lists it: give --sha256`);
  if (found !== wanted)
    throw new WeftError('invalid', `${file} is damaged: its SHA-256 is ${found}, and should be ${wanted}`);
  return { file, sha256: found };
}

async function chosenHosts(hosts: Hosts, { label: labels }: Choice, names: string[]): Promise<Host[]> {
  const chosen = names.length > 0 ? [] : (await hosts.list({ labels })).items;
  for (const name of new Set(names)) chosen.push(await hosts.get(name));
  const silent = chosen.filter(({ status }) => status.phase !== 'Ready').map(({ name }) => name);
  if (chosen.length === 0) throw new WeftError('not_found', 'no host matches');
  if (silent.length > 0)
    throw new WeftError('conflict', `nothing was changed, since these are not Ready: ${listSome(silent, 10)}`);
  return chosen;
}

async function switchTo(hosts: Hosts, name: string, release: string, timeout: string): Promise<void> {
  const deadline = performance.now() + parseDuration(timeout) + WAY_BACK_MS;
  let state: UpgradeState | undefined = await hosts.upgrade(name, release, { timeout });
  while (!state || state.trial) {
    if (performance.now() > deadline) throw new WeftError('host_unreachable', 'it has not come back: see its journal');
    await pause(500);
    state = await hosts
      .upgradeStatus(name)
      .catch((error) => (codeOf(error) === 'host_unreachable' ? undefined : Promise.reject(error)));
  }
  if (state.current !== release)
    throw new WeftError('conflict', `it went back to ${state.current}, because ${state.failure}`);
}

/** Host by host, and no further than the first that fails. */
async function roll(
  options: Choice,
  hosts: Hosts,
  chosen: Host[],
  releaseFor: (host: Host) => Promise<string>,
): Promise<void> {
  const items: { host: string; from: string | undefined; to: string }[] = [];
  for (const host of chosen) {
    const { name, status } = host;
    try {
      const to = await releaseFor(host);
      tell(to === status.release ? `${name} has ${to} already` : `Restarting the daemon of ${name} as ${to}`);
      await switchTo(hosts, name, to, options.timeout);
      items.push({ host: name, from: status.release, to });
    } catch (error) {
      const names = items.map((each) => each.host);
      const done = names.length > 0 ? ` These are done, and stay so: ${listSome(names, 10)}.` : '';
      throw new WeftError('conflict', `host ${name}: ${messageOf(error)}\nNo further host was touched.${done}`);
    }
  }
  print(options.output, { items }, () =>
    printTable(items.map(({ host, from, to }) => ({ HOST: host, FROM: from, TO: to }))),
  );
}

async function* readWithProgress(file: string, step: string): AsyncGenerator<Uint8Array> {
  const progress = progressLines();
  const { size } = await stat(file);
  let sent = 0;
  for await (const chunk of createReadStream(file)) {
    sent += chunk.length;
    progress(step, `${Math.floor((100 * sent) / size)}%`);
    yield chunk;
  }
  progress('Waiting while the host unpacks it');
}

export async function upgrade(options: Choice & { package: string; sha256?: string }, names: string[]): Promise<void> {
  const { file, sha256 } = await checkedPackage(options.package, options.sha256);
  const { hosts } = (await openContext(options)).client;
  let release: string | undefined;
  await roll(options, hosts, await chosenHosts(hosts, options, names), async ({ name, status }) => {
    if (release && release === status.release) return release;
    release = await hosts.storePackage(name, sha256, () => readWithProgress(file, `Sending ${file} to ${name}`));
    return release;
  });
}

export async function rollBack(options: Choice, names: string[]): Promise<void> {
  const { hosts } = (await openContext(options)).client;
  const chosen = await chosenHosts(hosts, options, names);
  const before = new Map<string, string>();
  const currents = new Set<string>();
  for (const { name } of chosen) {
    const { current, previous } = await hosts.upgradeStatus(name);
    if (!previous) tell(`${name} has no previous release`);
    else before.set(name, previous);
    if (previous) currents.add(current);
  }
  if (before.size === 0) throw new WeftError('conflict', 'there is nothing to roll back');
  // As after an upgrade that stopped part-way: the hosts that it did not reach must not go back too.
  if (names.length === 0 && currents.size > 1)
    throw new WeftError(
      'conflict',
      `nothing was changed, since the hosts run ${listSome([...currents])}: name those to roll back`,
    );
  await roll(
    options,
    hosts,
    chosen.filter(({ name }) => before.has(name)),
    async ({ name }) => before.get(name) ?? '',
  );
}
