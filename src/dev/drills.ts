import { existsSync } from 'node:fs';
import { rm, writeFile } from 'node:fs/promises';
import { hostPort } from '../resources/addressing.js';
import { defaultHostPorts, defaultPorts } from '../resources/config.js';
import { WeftError } from '../resources/errors.js';
import { isLocked } from '../runtime/file-lock.js';
import { endProcess, isAlive } from '../runtime/processes.js';
import { supervisedProcess } from '../runtime/supervisor.js';
import { pollUntil } from '../runtime/waiting.js';
import { type DevDc, type DevProcess, dcsOf, devPaths, holdFile, requireSettings } from './layout.js';

async function runningDc(dir: string, name: string): Promise<DevDc> {
  const dcs = dcsOf(dir, await requireSettings(dir));
  const dc = dcs.find((each) => each.name === name);
  if (!dc)
    throw new WeftError(
      'not_found',
      `there is no DC "${name}" in ${dir}: it has ${dcs.map((each) => each.name).join(', ')}`,
    );
  if (!existsSync(devPaths(dir).ready) || !(await isLocked(dir, 'weft dev')))
    throw new WeftError('environment', `"weft dev" is not running in ${dir}: start it, or name its folder with --dir`);
  return dc;
}

/** SIGKILL, with no restart until `revive`. An appliance is its agent, its etcd and its NATS. False if it was killed already. */
export async function kill(dir: string, name: string, target: DevProcess): Promise<boolean> {
  const dc = await runningDc(dir, name);
  const wasHeld = existsSync(holdFile(dc, target));
  await writeFile(holdFile(dc, target), '');
  const ids = await Promise.all(
    (target === 'agent' ? ['agent', 'etcd', 'nats'] : ['node']).map((each) => supervisedProcess(dc.dir, each)),
  );
  await Promise.all(ids.map((id) => id && endProcess(id, 0)));
  return !wasHeld;
}

/** Returns once the process runs again. False if it had not been killed. */
export async function revive(dir: string, name: string, target: DevProcess): Promise<boolean> {
  const dc = await runningDc(dir, name);
  const wasHeld = existsSync(holdFile(dc, target));
  await rm(holdFile(dc, target), { force: true });
  const serving = async (): Promise<boolean> => {
    const id = await supervisedProcess(dc.dir, target);
    // The metrics port is the last that either daemon opens.
    const endpoint =
      target === 'agent'
        ? hostPort(dc.address, defaultPorts.metrics)
        : hostPort(dc.hostAddress, defaultHostPorts.metrics);
    return (
      id !== undefined &&
      isAlive(id) &&
      fetch(`http://${endpoint}/`, { method: 'HEAD', signal: AbortSignal.timeout(1000) }).then(Boolean, () => false)
    );
  };
  if (!(await pollUntil(serving, 60_000)))
    throw new WeftError('environment', `the ${target} of DC ${name} did not come back: see ${dc.dir}/${target}.log`);
  return wasHeld;
}
