// What one pod takes from ConfigMaps and Secrets: its variables and its files.

import { listSome, quote } from '../resources/errors.js';
import { guestTextSchema } from '../resources/names.js';
import type { Container, PodVolume } from '../resources/pod.js';
import type { ReleasePod } from '../resources/stored-release.js';
import type { Kube } from './objects.js';
import type { KubeContainer, KubePod } from './pod-schema.js';
import type { Placed, Pod } from './workloads.js';

const MOST_SECRET_USES = 32;
const MOST_BYTES = 2 ** 20;

type Variable = Container['env'][number];
type Reference = { name: string; optional?: boolean | undefined };
/** A chart's own value, or one that its project's Secret has when the pod boots. */
type Value = Buffer | { name: string; key: string };

export interface Surroundings {
  objects: readonly Kube[];
  namespace: string;
  /** The keys of each Secret of the project. */
  secrets: ReadonlyMap<string, readonly string[]>;
}

function valuesOf(object: Kube<'ConfigMap' | 'Secret'>): Map<string, Value> {
  const [encoded, text] =
    object.kind === 'Secret' ? [object.data, object.stringData] : [object.binaryData, object.data];
  const decoded = (data: Record<string, string> = {}, encoding: BufferEncoding = 'utf8'): [string, Value][] =>
    Object.entries(data).map(([key, value]) => [key, Buffer.from(value, encoding)]);
  return new Map([...decoded(encoded, 'base64'), ...decoded(text)]);
}

export class PodData {
  readonly secrets: ReleasePod['secrets'] = [];
  readonly #sources = new Map<string, Map<string, Value> | undefined>();
  /** A small chart can name a large value many times. */
  #bytes = 0;

  constructor(
    private readonly pod: Pod,
    private readonly address: string,
    private readonly around: Surroundings,
  ) {}

  variables({ container, at }: Placed): Variable[] {
    const whole = (container.envFrom ?? []).flatMap(({ prefix = '', configMapRef, secretRef }, index) => {
      const field = `${at}.envFrom[${index}]`;
      const reference = configMapRef ?? secretRef;
      if (!reference) throw this.pod.refuse(field, 'needs configMapRef or secretRef');
      const values = this.#source(configMapRef ? 'ConfigMap' : 'Secret', reference, field);
      return [...(values ?? [])].map(([key, value]) => this.#variable(prefix + key, value, field));
    });
    const single = (container.env ?? []).flatMap(({ name, value = '', valueFrom }, index): Variable[] => {
      if (!valueFrom) return [{ name, value, expands: true }];
      const field = `${at}.env[${index}].valueFrom`;
      const { configMapKeyRef, secretKeyRef, fieldRef, resourceFieldRef } = valueFrom;
      const reference = configMapKeyRef ?? secretKeyRef;
      if (reference) {
        const values = this.#source(configMapKeyRef ? 'ConfigMap' : 'Secret', reference, field);
        const found = this.#valueIn(values, reference.key, reference, field);
        return found ? [this.#variable(name, found, field)] : [];
      }
      const fact = fieldRef
        ? this.#fact(fieldRef.fieldPath)
        : resourceFieldRef && amountOf(container, resourceFieldRef);
      if (fact !== undefined) return [{ name, value: fact }];
      throw fieldRef
        ? this.pod.refuse(`${field}.fieldRef.fieldPath`, `Weft has no ${quote(fieldRef.fieldPath)}`)
        : this.pod.refuse(`${field}.resourceFieldRef.resource`, 'the container does not state it');
    });
    return [...whole, ...single];
  }

  volume({ emptyDir, configMap, secret }: NonNullable<KubePod['volumes']>[number], index: number): PodVolume {
    const field = `volumes[${index}]`;
    if ([emptyDir, configMap, secret].filter(Boolean).length > 1)
      throw this.pod.refuse(field, 'has more than one source');
    const reference = configMap ?? (secret && { ...secret, name: secret.secretName });
    if (!reference) return emptyDir?.medium === 'Memory' ? { memory: Math.ceil(emptyDir.sizeLimit ?? 0) } : {};
    const values = this.#source(configMap ? 'ConfigMap' : 'Secret', reference, field);
    const {
      defaultMode = 0o644,
      items = [...(values?.keys() ?? [])].map((key) => ({ key, path: key, mode: undefined })),
    } = reference;
    const files = items.flatMap(({ key, path, mode = defaultMode }) => {
      const value = this.#valueIn(values, key, reference, field);
      if (!value) return [];
      this.#count(value, field);
      return {
        path,
        mode,
        ...(Buffer.isBuffer(value) ? { base64: value.toString('base64') } : { secret: this.#use(value, field) }),
      };
    });
    return { files };
  }

  #fact(path: string): string | undefined {
    const { name, labels, annotations, spec } = this.pod;
    const [, map, key = ''] = /^metadata\.(labels|annotations)\['(.*)'\]$/.exec(path) ?? [];
    if (map) return new Map(Object.entries(map === 'labels' ? labels : annotations)).get(key) ?? '';
    return new Map([
      ['metadata.name', name],
      ['metadata.namespace', this.around.namespace],
      ['spec.serviceAccountName', spec.serviceAccountName ?? 'default'],
      ['status.podIP', this.address],
      ['status.podIPs', this.address],
    ]).get(path);
  }

  #source(kind: 'ConfigMap' | 'Secret', { name, optional }: Reference, field: string): Map<string, Value> | undefined {
    const id = `${kind}/${name}`;
    if (!this.#sources.has(id)) {
      const own = this.around.objects.find((each) => each.kind === kind && each.metadata.name === name);
      const keys = kind === 'Secret' ? this.around.secrets.get(name) : undefined;
      const isData = own?.kind === 'ConfigMap' || own?.kind === 'Secret';
      this.#sources.set(id, isData ? valuesOf(own) : keys && new Map(keys.map((key) => [key, { name, key }])));
    }
    const values = this.#sources.get(id);
    if (values || optional) return values;
    throw this.pod.refuse(
      field,
      kind === 'Secret'
        ? `neither the chart nor the project has a Secret ${name}`
        : `the chart has no ConfigMap ${name}`,
    );
  }

  #valueIn(
    values: Map<string, Value> | undefined,
    key: string,
    { name, optional }: Reference,
    field: string,
  ): Value | undefined {
    if (values?.has(key) || optional) return values?.get(key);
    throw this.pod.refuse(
      field,
      `${name} has no key ${quote(key)}; its keys are: ${listSome([...(values?.keys() ?? [])])}`,
    );
  }

  #variable(name: string, value: Value, field: string): Variable {
    this.#count(value, field);
    if (!Buffer.isBuffer(value)) return { name, secret: this.#use(value, field) };
    const text = value.toString();
    if (guestTextSchema.safeParse(text).success && Buffer.from(text).equals(value)) return { name, value: text };
    throw this.pod.refuse(field, `the value for ${name} is not text: mount it as a file`);
  }

  #count(value: Value, field: string): void {
    this.#bytes += 100 + (Buffer.isBuffer(value) ? value.length : MOST_BYTES / 64);
    if (this.#bytes > MOST_BYTES) throw this.pod.refuse(field, "a pod's variables and files may take 1Mi");
  }

  #use({ name, key }: ReleasePod['secrets'][number], field: string): number {
    const known = this.secrets.findIndex((use) => use.name === name && use.key === key);
    if (known >= 0) return known;
    if (this.secrets.length === MOST_SECRET_USES)
      throw this.pod.refuse(field, `a pod may use ${MOST_SECRET_USES} values of the project's Secrets`);
    return this.secrets.push({ name, key }) - 1;
  }
}

function amountOf(
  { resources }: KubeContainer,
  { resource, divisor }: { resource: string; divisor?: number | undefined },
): string | undefined {
  const what = resource.endsWith('cpu') ? 'cpu' : 'memory';
  const amount =
    (resource.startsWith('requests') ? resources?.requests?.[what] : undefined) ?? resources?.limits?.[what];
  return amount === undefined ? undefined : String(Math.ceil(Number((amount / (divisor || 1)).toFixed(6))));
}
