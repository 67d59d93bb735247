// From what helm prints to the objects that Weft honours, or to a refusal that names the object and the field.

import { z } from 'zod';
import { listSome, quote, WeftError } from '../resources/errors.js';
import { nameSchema, portSchema } from '../resources/names.js';
import { podLimits } from '../resources/pod.js';
import { safeValidate } from '../resources/validation.js';
import { kubePodSchema, only, portOrName, secondsSchema, some, subdomainSchema, textMap } from './pod-schema.js';
import { readKubernetesYaml } from './yaml.js';

const MOST_OBJECTS = 300;
const MOST_NESTING = 64;

const metadataFields = { labels: textMap, annotations: textMap };
const template = z.strictObject({
  metadata: some({ ...metadataFields, name: z.string() }).optional(),
  spec: kubePodSchema,
});
const count = z.int().min(0).max(podLimits.pods, `a release has at most ${podLimits.pods} pods`);
const key = z.string().regex(/^(?!\.\.?$)[\w.-]{1,253}$/, 'must be of A-Z, a-z, 0-9 and "_.-"');
const base64 = z
  .string()
  .overwrite((text) => text.replace(/\s/g, ''))
  .pipe(z.base64());

/** A release is replaced whole, so these have nothing to steer. */
const ROLLOUT_FIELDS = {
  strategy: z.unknown(),
  updateStrategy: z.unknown(),
  podManagementPolicy: z.unknown(),
  revisionHistoryLimit: z.unknown(),
  minReadySeconds: z.unknown(),
  progressDeadlineSeconds: z.unknown(),
  ttlSecondsAfterFinished: z.unknown(),
};
const workloadFields = { ...ROLLOUT_FIELDS, selector: z.unknown() };

function objectOf<const Kind extends string, Shape extends z.ZodRawShape>(
  apiVersion: string,
  kind: Kind,
  shape: Shape,
) {
  const metadata = some({ ...metadataFields, namespace: z.string() }).extend({
    name: kind === 'Service' ? nameSchema : subdomainSchema,
  });
  return z.strictObject({ apiVersion: only(apiVersion), kind: z.literal(kind), metadata, ...shape });
}

const schemas = {
  Deployment: objectOf('apps/v1', 'Deployment', {
    spec: some({ ...workloadFields, replicas: count }).extend({ template }),
  }),
  StatefulSet: objectOf('apps/v1', 'StatefulSet', {
    spec: some({ ...workloadFields, replicas: count, serviceName: nameSchema }).extend({ template }),
  }),
  Job: objectOf('batch/v1', 'Job', {
    spec: some({
      ...workloadFields,
      parallelism: count.min(1),
      completions: count.min(1),
      completionMode: z.enum(['NonIndexed', 'Indexed']),
      backoffLimit: z.int().min(0).max(1e6),
      activeDeadlineSeconds: secondsSchema.min(1),
      suspend: only(false),
    })
      .extend({ template })
      .refine(({ parallelism = 1, completions = parallelism }) => completions <= parallelism, {
        path: ['completions'],
        error: "all of a Job's pods run at once, so it must not be above parallelism",
      }),
  }),
  Pod: objectOf('v1', 'Pod', { spec: kubePodSchema }),
  Service: objectOf('v1', 'Service', {
    spec: some({
      type: only('ClusterIP'),
      clusterIP: only('None'),
      internalTrafficPolicy: z.enum(['Cluster', 'Local']),
      sessionAffinity: z.enum(['None', 'ClientIP']),
      publishNotReadyAddresses: z.boolean(),
      ports: z
        .array(
          some({
            name: z.string(),
            protocol: only('TCP', 'UDP'),
            targetPort: portOrName,
            appProtocol: z.string(),
          }).extend({ port: portSchema }),
        )
        .max(32),
    }).extend({ selector: textMap }),
  }),
  ConfigMap: objectOf(
    'v1',
    'ConfigMap',
    some({ data: z.record(key, z.string()), binaryData: z.record(key, base64), immutable: z.boolean() }).shape,
  ),
  Secret: objectOf(
    'v1',
    'Secret',
    some({
      data: z.record(key, base64),
      stringData: z.record(key, z.string()),
      immutable: z.boolean(),
      type: z
        .string()
        .refine((type) => !type.endsWith('service-account-token'), 'there is no Kubernetes API to have a token for'),
    }).shape,
  ),
};

type Schemas = typeof schemas;
export type Kube<Kind extends keyof Schemas = keyof Schemas> = z.output<Schemas[Kind]>;

const outlineSchema = z.object({
  kind: z.string().regex(/^\w{1,63}$/),
  metadata: z.object({
    name: z.string().default('unnamed'),
    annotations: z.record(z.string(), z.unknown()).optional(),
  }),
});

export function titleOf({ kind, metadata }: { kind: string; metadata: { name: string } }): string {
  return `${kind}/${subdomainSchema.safeParse(metadata.name).success ? metadata.name : quote(metadata.name)}`;
}

export function refusal(object: Parameters<typeof titleOf>[0], field: string, why: string): WeftError {
  return new WeftError('invalid', `${titleOf(object)}: ${field}: ${why}`);
}

/** Those in which null is empty text, and empty text counts. */
const HOLDS_TEXT = /^(data|stringData|binaryData|labels|annotations|selector|nodeSelector|args|command)$/;

/** Templates leave many fields null or empty, which Kubernetes takes as absent. `path` has the innermost name first. */
function pruned(value: unknown, path: readonly string[] = []): unknown {
  const [, holder = '', outer] = path;
  if (path.length > MOST_NESTING)
    throw new WeftError('invalid', `an object is nested deeper than ${MOST_NESTING} levels`);
  if (value === null || value === '') return HOLDS_TEXT.test(holder) ? '' : undefined;
  if (typeof value !== 'object') return value;
  const entries = Object.entries(value)
    .map(([name, each]) => [name, pruned(each, [name, ...path])] as const)
    .filter(([, each]) => each !== undefined);
  // A volume with no source would be an emptyDir.
  if (entries.length === 0) return outer === 'volumes' ? {} : undefined;
  return Array.isArray(value) ? entries.map(([, each]) => each) : Object.fromEntries(entries);
}

function itemsOf(document: unknown): unknown[] {
  const { kind, items = [] } = Object(document);
  return kind === 'List' && Array.isArray(items) ? items : [document];
}

function isKnown(kind: string): kind is keyof Schemas {
  return Object.hasOwn(schemas, kind);
}

/** What is wrong with it goes to `flaws`, and what is skipped to `notices`. */
function readObject(document: unknown, namespace: string, flaws: string[], notices: Set<string>): Kube[] {
  const { data: outline } = outlineSchema.safeParse(document);
  if (!outline) throw new WeftError('invalid', 'it renders an object that has no kind, or no metadata');
  const { kind, metadata } = outline;
  const title = titleOf(outline);
  const hook = metadata.annotations?.['helm.sh/hook'];
  const isTest =
    typeof hook === 'string' && hook.split(',').every((each) => /^\s*test(-success|-failure)?\s*$/.test(each));
  if (isTest) notices.add(`${title} is skipped: it is a test hook`);
  else if (kind === 'ServiceAccount') notices.add(`${title} is skipped: there is no Kubernetes API`);
  else if (hook !== undefined) flaws.push(`${title}: metadata.annotations["helm.sh/hook"]: Weft runs no hooks`);
  else if (!isKnown(kind))
    flaws.push(`${title}: kind: there is no Kubernetes API, and Weft runs only ${Object.keys(schemas).join(', ')}`);
  else {
    const result = safeValidate<z.ZodType<Kube>>(schemas[kind], document);
    if ('flaws' in result) {
      flaws.push(
        ...result.flaws.map(
          ({ field, message }) =>
            `${title}: ${field}: ${message.replace('unknown field', 'Weft cannot honour this field')}`,
        ),
      );
      return [];
    }
    const object = result.data;
    if ((object.metadata.namespace ?? namespace) !== namespace)
      flaws.push(`${title}: metadata.namespace: must be the project's name, ${namespace}`);
    const idle =
      'spec' in object ? Object.keys(object.spec).filter((field) => Object.hasOwn(ROLLOUT_FIELDS, field)) : [];
    if (idle.length > 0)
      notices.add(`${title}: spec.${idle.join(', spec.')}: no effect, since a release starts and goes as a whole`);
    return [object];
  }
  return [];
}

export function readObjects(rendered: string, namespace: string, notices: Set<string>): Kube[] {
  const documents = readKubernetesYaml(rendered, 'what it renders')
    .flatMap((document) => pruned(document) ?? [])
    .flatMap(itemsOf);
  if (documents.length > MOST_OBJECTS) throw new WeftError('invalid', `it renders more than ${MOST_OBJECTS} objects`);
  const flaws: string[] = [];
  const objects = documents.flatMap((document) => readObject(document, namespace, flaws, notices));
  const titles = objects.map(titleOf);
  flaws.push(
    ...titles
      .filter((title, index) => titles.indexOf(title) < index)
      .map((title) => `${title}: metadata.name: is given twice`),
  );
  if (flaws.length > 0)
    throw new WeftError(
      'invalid',
      listSome(
        flaws.map((flaw) => `\n  ${flaw}`),
        10,
      )
        .replaceAll(', \n', '\n')
        .trimStart(),
    );
  return objects;
}
