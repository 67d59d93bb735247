import { requireRecord } from '../control/records.js';
import { MOST_CHART_BYTES, uploadedChartSchema } from '../resources/chart.js';
import { WeftError } from '../resources/errors.js';
import { formatSize } from '../resources/quantity.js';
import { ChartStore } from './chart-store.js';
import type { Call, Operation, Reply } from './operation.js';
import { chunksOf } from './uploads.js';

const GZIP = Buffer.from([0x1f, 0x8b]);

async function uploadChart({ services, project = '', incoming }: Call): Promise<Reply> {
  const { uid } = requireRecord(services.view, 'projects', { name: project }).row.internal;
  const chunks: Buffer[] = [];
  let bytes = 0;
  for await (const chunk of chunksOf(incoming)) {
    bytes += chunk.length;
    if (bytes > MOST_CHART_BYTES)
      throw new WeftError('too_large', `a chart's archive may have ${formatSize(MOST_CHART_BYTES)}`);
    chunks.push(chunk);
  }
  const archive = Buffer.concat(chunks);
  if (!archive.subarray(0, 2).equals(GZIP))
    throw new WeftError('invalid', 'a chart must be a gzipped tar, as "helm package" writes it');
  const { digest } = await new ChartStore(services, project, uid).keepArchive(archive);
  return { status: 200, body: { digest } };
}

export function chartRoutes(): Operation[] {
  return [
    {
      id: 'uploadChart',
      tag: 'Chart',
      method: 'post',
      path: '/api/v1/projects/{project}/charts',
      summary: "Upload a Helm chart's archive, for a function or a task to name",
      access: 'member',
      keepsNoAnswer: true,
      upload: 'application/gzip',
      answers: { 200: { description: 'Stored', schema: uploadedChartSchema } },
      handle: uploadChart,
    },
  ];
}
