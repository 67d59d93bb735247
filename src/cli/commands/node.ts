import { join, resolve } from 'node:path';
import { Releases } from '../../appliance-keeper/releases.js';
import { startNodeDaemon } from '../../node-daemon/daemon.js';
import { followBundle } from '../../node-daemon/follow-bundle.js';
import { launchDaemon, type Tenure } from '../../node-daemon/launcher.js';
import { logCopier } from '../../node-daemon/own-log.js';
import { bundleFiles } from '../../resources/bundle.js';
import { nodeConfigSchema } from '../../resources/config.js';
import { messageOf, WeftError } from '../../resources/errors.js';
import { isApplianceBundle } from '../../runtime/bundle.js';
import { readConfig } from '../../runtime/config-file.js';
import { createLog } from '../../runtime/log.js';
import { hostTools, provide } from '../../toolchain/tools.js';
import { aborted, stopSignal } from '../terminal.js';

async function runDaemon(
  configFile: string,
  dir: string,
  tenure: Tenure,
  signal: AbortSignal,
  releases?: Releases,
): Promise<void> {
  const config = await readConfig(configFile, nodeConfigSchema);
  const copy = logCopier(dir);
  const log = createLog(config.logLevel, { host: config.name }, copy);
  const tools = await provide(hostTools, { signal, progress: (step, detail) => detail ?? log.info(step) });
  const daemon = await startNodeDaemon(config, dir, tools, log, signal, tenure, releases).catch((error) => {
    copy(`${JSON.stringify({ level: 'fatal', time: new Date(), host: config.name, msg: messageOf(error) })}\n`);
    throw error;
  });
  await aborted(signal);
  await daemon.stop();
}

export async function runNode(options: {
  config: string;
  bundle?: string;
  appliance?: string;
  dir: string;
}): Promise<void> {
  const { bundle, appliance: image } = options;
  const dir = resolve(options.dir);
  const hasAppliance = bundle !== undefined && isApplianceBundle(bundle);
  if (image && !hasAppliance)
    throw new WeftError(
      'invalid',
      `--appliance needs --bundle to be a DC's folder from "weft cluster init"${bundle ? `, and ${bundle} is none` : ''}`,
    );
  await launchDaemon(dir, stopSignal(), async (tenure, signal) => {
    if (!hasAppliance) return runDaemon(bundle ? join(bundle, bundleFiles.node) : options.config, dir, tenure, signal);
    const releases = await Releases.open(dir, { bundle, image });
    const run = (config: string, until: AbortSignal): Promise<void> => runDaemon(config, dir, tenure, until, releases);
    await followBundle(releases, signal, run).finally(() => releases.stop());
  });
}
