import { resolve } from 'node:path';
import { startNodeDaemon } from '../../node-daemon/daemon.js';
import { nodeConfigSchema } from '../../resources/config.js';
import { readConfig } from '../../runtime/config-file.js';
import { createLog } from '../../runtime/log.js';
import { hostTools, provide } from '../../toolchain/tools.js';
import { aborted, stopSignal } from '../terminal.js';

export async function runNode(options: { config: string; dir: string }): Promise<void> {
  const signal = stopSignal();
  const config = await readConfig(options.config, nodeConfigSchema);
  const log = createLog(config.logLevel, { host: config.name });
  const tools = await provide(hostTools, { signal, progress: (step, detail) => detail ?? log.info(step) });
  const daemon = await startNodeDaemon(config, resolve(options.dir), tools, log, signal);
  await aborted(signal);
  await daemon.stop();
}
