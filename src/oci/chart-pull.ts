import { mkdtemp, readFile, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { MOST_CHART_BYTES } from '../resources/chart.js';
import { WeftError } from '../resources/errors.js';
import { formatSize } from '../resources/quantity.js';
import { bareManifest, MAX_DOCUMENT_BYTES, manifestSchema, parseDocument } from './manifests.js';
import { readManifest } from './registry.js';
import { type SkopeoOptions, withSkopeo } from './skopeo.js';

/** Helm pushed the second before 3.7, and still pulls it. */
const CHART_LAYERS = ['application/vnd.cncf.helm.chart.content.v1.tar+gzip', 'application/tar+gzip'];

/** The archive of a Helm chart in a registry. It takes the guarded way that images take, since helm itself gets no network. */
export async function pullChart(options: Omit<SkopeoOptions, 'home'>): Promise<Buffer> {
  const home = await mkdtemp(join(tmpdir(), 'weft-pull-'));
  return withSkopeo({ ...options, home }, async (skopeo) => {
    const { data } = manifestSchema.safeParse(
      parseDocument(manifestSchema.partial(), (await readManifest(skopeo, options.reference)).toString(), 'manifest'),
    );
    const layer = data?.layers.find(({ mediaType }) => CHART_LAYERS.includes(mediaType));
    if (!data || !layer) throw new WeftError('invalid', 'what the registry has there is no Helm chart');
    const tooLarge = new WeftError('invalid', `it is larger than ${formatSize(MOST_CHART_BYTES)}`);
    if (layer.size > MOST_CHART_BYTES) throw tooLarge;
    let received = 0;
    skopeo.relay.onBytes = (count) => {
      received += count;
      if (received > MOST_CHART_BYTES + MAX_DOCUMENT_BYTES) throw tooLarge;
    };
    const dir = join(home, 'blobs');
    await skopeo.copy(skopeo.relay.offer(bareManifest({ config: data.config, layers: [layer] })), dir);
    return readFile(join(dir, layer.digest.slice('sha256:'.length)));
  }).finally(() => rm(home, { recursive: true, force: true }));
}
