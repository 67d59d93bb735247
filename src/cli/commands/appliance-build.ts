import { buildImage } from '../../cluster/image-build.js';
import { endOfLife, inspectNode } from '../../cluster/node-runtime.js';
import { releaseName } from '../../resources/appliance-image.js';
import { WeftError } from '../../resources/errors.js';
import type { Globals } from '../context.js';
import { print } from '../output.js';
import { progressLines, stopSignal, tell } from '../terminal.js';

export async function buildAppliance(
  options: Globals & { out: string; node?: string; hostPackage: boolean },
): Promise<void> {
  const { out, hostPackage } = options;
  const signal = stopSignal();
  try {
    const node = await inspectNode(options.node ?? process.execPath, signal);
    const end = endOfLife(node.version);
    if (Date.now() > Date.parse(`${end}T23:59:59Z`)) {
      const advice = 'Give --node a release that is supported';
      tell(`warning: Node ${node.version} reached its end of life on ${end}, and gets no security fixes. ${advice}`);
    }
    const image = await buildImage({ out, node, withHostPackage: hostPackage, progress: progressLines(), signal });
    const release = releaseName(image);
    print(options.output, { release, folder: out }, () => console.log(`Built ${release} in ${out}`));
  } catch (error) {
    throw signal.aborted ? new WeftError('environment', `the build was interrupted, and ${out} is as it was`) : error;
  }
}
