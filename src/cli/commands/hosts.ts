// The commands that take a host out of service, and put it back.
import { WeftError } from '../../resources/errors.js';
import { hostKind } from '../../resources/host.js';
import { parseDuration } from '../../resources/quantity.js';
import { pause } from '../../runtime/waiting.js';
import { type Globals, openContext } from '../context.js';
import { print, printRecord } from '../output.js';
import { progressLines, tell } from '../terminal.js';

/** How long the stops that --force begins may take. */
const FORCE_WAIT_MS = 60_000;

export async function setCordon(action: 'cordon' | 'uncordon', options: Globals, name: string): Promise<void> {
  printRecord(options.output, hostKind, await (await openContext(options)).client.hosts[action](name));
}

export async function drain(options: Globals & { deadline: string; force?: boolean }, name: string): Promise<void> {
  const { client } = await openContext(options);
  const progress = progressLines();
  const deadline = performance.now() + parseDuration(options.deadline);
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
          : '; it goes on draining. With --force, what blocks is stopped at the deadline';
        throw new WeftError('conflict', `${name} is not empty after ${options.deadline}${advice}`);
      }
      for (const [project = '', vm = ''] of stoppable.map(({ microvm }) => microvm.split('/')))
        await client.microvms(project).stop(vm);
    }
    await pause(300);
  }
}
