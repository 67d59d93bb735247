// Renders the charts that functions and tasks name, before the leader sees them.

import { Helm } from '../charts/helm.js';
import type { Translation } from '../charts/release.js';
import { translateOnThread } from '../charts/thread.js';
import type { Pins } from '../control/commands.js';
import { pinKey } from '../control/images.js';
import { sealPodSpecs } from '../control/pod-specs.js';
import { rendersAlike } from '../control/releases.js';
import { digestOf } from '../oci/manifests.js';
import { parseChart } from '../resources/chart.js';
import { listSome, WeftError } from '../resources/errors.js';
import { parseReference } from '../resources/image-reference.js';
import type { Manifest } from '../resources/manifest.js';
import { recordId } from '../resources/stored.js';
import type { PodImage, Release, ReleasePod } from '../resources/stored-release.js';
import { unlessAborted } from '../runtime/deadline.js';
import type { Log } from '../runtime/log.js';
import { sha256 } from '../runtime/secrets.js';
import { ChartStore } from './chart-store.js';
import type { ImagePins } from './image-pins.js';
import { LOOKUP_MS, LookupTurns } from './lookup-turns.js';
import type { Services } from './operation.js';
import { secretFor } from './pin-sources.js';

type Workload = Extract<Manifest, { kind: 'Function' | 'Task' }>;

/** One record of a request. */
interface Job {
  record: Workload;
  project: string;
  chart: string;
  records: readonly Manifest[];
  signal: AbortSignal;
}

const UNCONFINED = 'values.schema.json is not checked, since helm cannot be confined on this appliance';

export class ChartPins {
  readonly #turns = new LookupTurns({ all: 2, project: 1 });
  #helm: Promise<Helm> | undefined;

  constructor(
    private readonly services: Pick<Services, 'view' | 'blobs' | 'config' | 'pki' | 'replica'>,
    private readonly images: ImagePins,
    private readonly findHelm: () => Promise<string>,
    private readonly log: Log,
  ) {}

  /** The caller must be allowed to write `records`. */
  async pin(records: readonly Manifest[]): Promise<Pins | undefined> {
    const named = records
      .filter((record) => record.kind === 'Function' || record.kind === 'Task')
      .filter(({ spec }) => spec.chart);
    if (named.length === 0) return undefined;
    const { view, replica } = this.services;
    await replica.catchUp();
    const signal = AbortSignal.timeout(LOOKUP_MS);
    const late = new WeftError('unavailable', `the chart and its images were not ready within ${LOOKUP_MS / 1000} s`);
    const pins: Pins = {};
    for (const record of named) {
      const { kind, project = '', spec } = record;
      const id = recordId(record);
      // A task never changes.
      if (kind === 'Task' ? view.get('tasks', id) : rendersAlike(spec, view.get('functions', id)?.row.spec)) continue;
      const job = { record, project, chart: spec.chart ?? '', records, signal };
      pins[pinKey(record)] = await this.#turns.take(project, signal, late, async () => ({
        release: await this.#release(job),
      }));
    }
    return pins;
  }

  #openHelm(): Promise<Helm> {
    this.#helm ??= this.findHelm().then(async (program) => {
      const helm = await Helm.open(program, AbortSignal.timeout(60_000));
      if (!helm.isConfined) this.log.warn({ cause: helm.whyUnconfined }, 'helm cannot be confined');
      return helm;
    });
    return this.#helm.catch((error) => {
      this.#helm = undefined;
      throw error;
    });
  }

  async #release(job: Job): Promise<Release> {
    const { record, project, records, signal } = job;
    const { view, pki } = this.services;
    const store = new ChartStore(this.services, project, view.get('projects', project)?.row.internal.uid ?? project);
    const { data, stored } = await this.#archive(job, store);
    const helm = await unlessAborted(this.#openHelm(), signal);
    const rendered = await helm.render(
      { archive: data, values: record.spec.values ?? {}, release: record.name, namespace: project },
      signal,
    );
    const secrets = new Map(view.find('secrets', 'project', project).map(({ row }) => [row.name, row.status.keys]));
    for (const each of records)
      if (each.kind === 'Secret' && each.project === project && each.spec.data)
        secrets.set(each.name, Object.keys(each.spec.data).sort());
    const entrance =
      record.kind === 'Function' ? { service: record.spec.service ?? '', port: record.spec.port } : undefined;
    const { name, pods, specs, serve, notices } = await translateOnThread(
      rendered,
      { namespace: project, secrets, serve: entrance },
      signal,
    );
    const pinned = await this.#pinImages(job, pods);
    return {
      chart: { name, digest: digestOf(data), blob: stored ?? (await store.keepArchive(data)).blob },
      specs: await store.keep(sealPodSpecs(pki.keyring, project, specs)),
      hash: sha256(JSON.stringify(specs)),
      pods: pinned,
      serve,
      notices: helm.isConfined ? notices : [...notices, UNCONFINED],
    };
  }

  /** The pin of a chart in a registry holds for as long as the spec names the same one. */
  async #archive(
    { record, project, chart, records, signal }: Job,
    store: ChartStore,
  ): Promise<{ data: Buffer; stored?: Release['chart']['blob'] }> {
    const old = record.kind === 'Function' ? this.services.view.get('functions', recordId(record))?.row : undefined;
    const kept = old?.spec.chart === chart ? old.internal.versions[0]?.release?.chart : undefined;
    if (kept) return { data: await store.read(kept.blob), stored: kept.blob };
    const reference = parseChart(chart);
    if (reference)
      return {
        data: await this.images.pullChart(
          { owner: project, pullSecret: record.spec.pullSecret },
          reference,
          records,
          signal,
        ),
      };
    const { blob, fresh } = await store.findArchive(chart);
    return { data: await store.read(blob), stored: fresh ? blob : undefined };
  }

  /** A password goes only to the registry that its Secret names, or that leaves no doubt. */
  #pullSecretFor(
    { record, project, chart, records }: Job,
    host: string,
    pod: Translation['pods'][number],
    all: Translation['pods'],
  ): string | undefined {
    const hostsOf = (pods: Translation['pods']): string[] => [
      ...new Set(pods.flatMap(({ images }) => images.flatMap(({ name }) => parseReference(name)?.host ?? []))),
    ];
    const { view, pki } = this.services;
    const { pullSecret } = record.spec;
    const chartHost = parseChart(chart)?.host;
    const candidates = [
      ...pod.pullSecrets.map((name) => ({ name, hosts: hostsOf([pod]) })),
      ...(pullSecret ? [{ name: pullSecret, hosts: chartHost ? [chartHost] : hostsOf(all) }] : []),
    ];
    return candidates.find(({ name, hosts }) => {
      const values = secretFor(records, view, pki.keyring, { project, name });
      if (!values) throw new WeftError('invalid', `project ${project} has no Secret ${name} to pull images with`);
      if (values.registry === undefined && hosts.length > 1)
        throw new WeftError(
          'invalid',
          `its images are from ${listSome(hosts)}: give Secret ${name} a key "registry" with the one that it is for`,
        );
      return (values.registry?.trim() ?? hosts[0]) === host;
    })?.name;
  }

  /** The leader finds those that are the project's own. */
  async #pinImages(job: Job, pods: Translation['pods']): Promise<ReleasePod[]> {
    const lookUp = this.images.lookups(job.records, job.signal);
    const pinImage = async (pod: Translation['pods'][number], { name }: PodImage): Promise<PodImage> => {
      const reference = parseReference(name);
      if (!reference) return { name };
      const pullSecret = this.#pullSecretFor(job, reference.host, pod, pods);
      const pin = await lookUp({ owner: job.project, image: name, pullSecret }, reference);
      if ('problem' in pin)
        throw new WeftError({ ...pin.problem, detail: `pod ${pod.name}: image ${name}: ${pin.problem.detail}` });
      return { name, source: pin.source, pullSecret };
    };
    return Promise.all(
      pods.map(async (pod) => {
        const { pullSecrets: _, ...rest } = pod;
        return { ...rest, images: await Promise.all(pod.images.map((image) => pinImage(pod, image))) };
      }),
    );
  }
}
