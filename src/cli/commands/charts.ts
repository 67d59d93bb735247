import { readFile, stat } from 'node:fs/promises';
import { readKubernetesYaml } from '../../charts/yaml.js';
import { type ChartStatus, MOST_CHART_BYTES } from '../../resources/chart.js';
import { invalidField, messageOf, WeftError } from '../../resources/errors.js';
import { plain } from '../../resources/plain-text.js';
import { formatSize, MiB } from '../../resources/quantity.js';
import { readText } from '../../runtime/documents.js';
import { isMapping } from '../../runtime/loose-input.js';
import { packChart } from '../chart-folder.js';
import { type Globals, openContext } from '../context.js';
import { print } from '../output.js';
import { tell } from '../terminal.js';
import type { Fields } from './spec-edits.js';

/** What `withChart` in syntax/template.ts parses. */
export interface ChartOptions {
  chart?: string;
  values?: string[];
  set?: Record<string, string>;
  setString?: Record<string, string>;
}

async function archiveAt(path: string): Promise<Buffer> {
  const found = await stat(path);
  const archive = found.isDirectory() ? await packChart(path) : undefined;
  if ((archive?.length ?? found.size) > MOST_CHART_BYTES)
    throw new Error(`it is larger than ${formatSize(MOST_CHART_BYTES)}`);
  return archive ?? readFile(path);
}

async function uploadFrom(options: Globals, path: string): Promise<string> {
  const archive = await archiveAt(path).catch((error) => {
    throw new WeftError('invalid', `cannot read the chart ${path}: ${messageOf(error)}`);
  });
  const { client, project } = await openContext(options);
  return client.uploadChart(project, archive);
}

export async function upload(options: Globals, path: string): Promise<void> {
  const digest = await uploadFrom(options, path);
  print(options.output, { digest }, () => console.log(digest));
}

/** As Helm merges values: maps key by key. A null stays, since it removes one of the chart's defaults. */
export function mergedValues(old: Fields, given: Fields): Fields {
  const merged = new Map(Object.entries(old));
  for (const [key, value] of Object.entries(given)) {
    const earlier = merged.get(key);
    merged.set(key, isMapping(earlier) && isMapping(value) ? mergedValues(earlier, value) : value);
  }
  return Object.fromEntries(merged);
}

function nested(path: string, value: unknown): Fields {
  const keys = path.split(/(?<!\\)\./).map((key) => key.replaceAll('\\.', '.'));
  if (keys.some((key) => key === '' || key.includes('[')))
    throw invalidField('--set', `${path} must be keys joined by ".": give a list with --values`);
  return Object(keys.reduceRight((inner, key) => ({ [key]: inner }), value));
}

async function valuesIn(file: string): Promise<Fields> {
  const [values = {}, ...more] = readKubernetesYaml(await readText(file, MiB), file);
  if (!isMapping(values) || more.length > 0) throw new WeftError('invalid', `${file} must hold one map of values`);
  return values;
}

/** The spec's `chart` and `values`, as far as they are given. A file or a folder is uploaded. */
export async function chartOf(
  options: Globals & ChartOptions,
): Promise<{ chart: string | undefined; values: Fields | undefined }> {
  const { chart, values: files = [], set = {}, setString = {} } = options;
  const typed = (text: string): unknown =>
    /^(true|false|null|0|-?[1-9]\d{0,14})$/.test(text) ? JSON.parse(text) : text;
  const layers = [
    ...(await Promise.all(files.map(valuesIn))),
    ...Object.entries(set).map(([path, text]) => nested(path, typed(text))),
    ...Object.entries(setString).map(([path, text]) => nested(path, text)),
  ];
  return {
    chart: chart === undefined || /^(oci:\/\/|sha256:)/.test(chart) ? chart : await uploadFrom(options, chart),
    values: layers.length > 0 ? layers.reduce(mergedValues) : undefined,
  };
}

export function tellNotices(chart: ChartStatus | undefined): void {
  for (const notice of chart?.notices ?? []) tell(`notice: ${plain(notice)}`);
}
