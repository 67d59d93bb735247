import { startAgent } from '../../agent/agent.js';
import { agentConfigSchema } from '../../resources/config.js';
import { readConfig } from '../../runtime/config-file.js';
import { createLog } from '../../runtime/log.js';
import { provideHelm } from '../../toolchain/helm.js';
import { agentTools, provide } from '../../toolchain/tools.js';
import { aborted, stopSignal } from '../terminal.js';

export async function runAgent(options: { config: string }): Promise<void> {
  const signal = stopSignal();
  const config = await readConfig(options.config, agentConfigSchema);
  const log = createLog(config.logLevel, { dc: config.dc });
  const tools = await provide(agentTools, { signal, progress: (step, detail) => detail ?? log.info(step) });
  const agent = await startAgent(config, { ...tools, findHelm: () => provideHelm(signal) }, log);
  await Promise.race([aborted(signal).then(agent.drain), agent.failed]).finally(() => agent.stop());
}
