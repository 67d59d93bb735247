// The commands that change a host: its labels and engines, and whether it is in service.

import { WeftError } from '../../resources/errors.js';
import { hostKind } from '../../resources/host.js';
import { parseDuration } from '../../resources/quantity.js';
import { pause } from '../../runtime/waiting.js';
import { type Globals, openContext } from '../context.js';
import { print, printRecord, printTable } from '../output.js';
import { progressLines, tell } from '../terminal.js';

/** How long the stops that --force begins may take. */
const FORCE_WAIT_MS = 60_000;

export async function hostToken(options: Globals & { ttl: string }, name: string): Promise<void> {
  const answer = await (await openContext(options)).client.hosts.createJoinToken(name, { ttl: options.ttl });
  print(options.output, answer, () => console.log(answer.token));
}

/** An entry of `changes` with no value is removed. */
function edited(old: Record<string, string>, changes: Record<string, string | undefined>): Record<string, string> {
  return Object.fromEntries(
    Object.entries({ ...old, ...changes }).flatMap(([key, value]) => (value === undefined ? [] : [[key, value]])),
  );
}

export async function labelHost(
  options: Globals,
  name: string,
  changes: Record<string, string | undefined>,
): Promise<void> {
  const { hosts } = (await openContext(options)).client;
  const host = await hosts.update(name, ({ spec, labels }) => ({ spec, labels: edited(labels, changes) }));
  print(options.output, host, () => printTable(Object.entries(host.labels).map(([KEY, VALUE]) => ({ KEY, VALUE }))));
}

export async function setEngineBuilds(
  options: Globals,
  name: string,
  changes: Record<string, string | undefined> = {},
): Promise<void> {
  const { hosts } = (await openContext(options)).client;
  const host =
    Object.keys(changes).length === 0
      ? await hosts.get(name)
      : await hosts.update(name, ({ spec }) => {
          const builds = edited(spec.engineBuilds ?? {}, changes);
          return { spec: { ...spec, engineBuilds: Object.keys(builds).length > 0 ? builds : undefined } };
        });
  const rows = Object.entries(host.spec.engineBuilds ?? {}).map(([ENGINE, IMAGE]) => ({ ENGINE, IMAGE }));
  print(options.output, host, () => (rows.length > 0 ? printTable(rows) : tell(`${name} has no engine builds.`)));
}

export async function setCordon(action: 'cordon' | 'uncordon', options: Globals, name: string): Promise<void> {
  printRecord(options.output, hostKind, await (await openContext(options)).client.hosts[action](name));
}

export async function drain(options: Globals & { timeout: string; force?: boolean }, name: string): Promise<void> {
  const { client } = await openContext(options);
  const progress = progressLines();
  const deadline = performance.now() + parseDuration(options.timeout);
  const { appliance } = (await client.hosts.drain(name)).status;
  if (appliance)
    tell(`warning: the appliance of DC ${appliance.dc} stays on ${name}, and is down whenever that host is`);
  for (;;) {
    const state = await client.hosts.drainStatus(name);
    const { draining, moving, blocking } = state;
    const lines = [
      ...moving.map((id) => `  ${id} is leaving`),
      ...blocking.map(({ microvm, reason }) => `  ${microvm} blocks: ${reason}`),
    ];
    if (lines.length === 0)
      return print(options.output, state, () =>
        tell(`Nothing ${appliance ? 'else ' : ''}runs on ${name} now. It stays cordoned.`),
      );
    if (!draining) throw new WeftError('conflict', `the drain of ${name} was called off`);
    progress(`Draining ${name}:\n${lines.join('\n')}`);
    if (performance.now() > deadline) {
      const stoppable = blocking.filter(({ stopping, stray, results }) => !stopping && !stray && !results);
      const mayClear = stoppable.length + moving.length > 0 || blocking.some(({ results }) => results);
      if (!options.force || !mayClear || performance.now() > deadline + FORCE_WAIT_MS) {
        print(options.output, state, () => {});
        const advice = options.force
          ? ''
          : '; it goes on draining. With --force, what still blocks after --timeout is stopped';
        throw new WeftError('conflict', `${name} is not empty after ${options.timeout}${advice}`);
      }
      for (const [project = '', vm = ''] of stoppable.map(({ microvm }) => microvm.split('/')))
        await client.microvms(project).stop(vm);
    }
    await pause(300);
  }
}
