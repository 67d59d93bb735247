import type { VNode } from 'preact';
import { parse } from 'yaml';
import { engines } from '../../resources/engine.js';
import { messageOf } from '../../resources/errors.js';
import type { Flavor } from '../../resources/flavor.js';
import { collectionPath } from '../../resources/kind.js';
import { useApi } from '../data/context.js';
import { usePolled } from '../data/polled.js';
import { linkTo, type WorkloadKind } from '../data/route.js';
import { createRecord, FormDialog, NAME_FIELD } from '../parts/form.js';
import { type Field, listOf, type Values, wholeNumber, words } from '../parts/form-values.js';
import { Failure } from '../parts/states.js';
import { nounOf } from './wording.js';

const IMAGE_HINT = "The project's own, busybox, or a registry reference";

const COMMAND: Field = {
  path: 'spec.command',
  label: 'Command',
  hint: "In place of the image's. Quotes work as in a shell, but no shell runs it",
  multiline: true,
  parse: words,
};

const SCALE: Field[] = [
  { path: 'spec.scale.min', label: 'Fewest replicas', hint: 'Default: 0', parse: wholeNumber },
  { path: 'spec.scale.max', label: 'Most replicas', hint: 'Default: 1', parse: wholeNumber },
];

function mapping(text: string): unknown {
  let value: unknown;
  try {
    value = parse(text);
  } catch (error) {
    throw new Error(`is not valid YAML: ${messageOf(error).split('\n')[0]?.replace(/:$/, '')}`);
  }
  if (typeof value !== 'object' || Array.isArray(value)) throw new Error('must be lines of FIELD: VALUE');
  return value;
}

function weightSource(text: string): object[] {
  return [text.startsWith('hf://') ? { huggingFace: text.slice('hf://'.length) } : { url: text }];
}

function fieldsOf({ name }: WorkloadKind, flavors: readonly Flavor[]): Field[] {
  const options = flavors.map(({ name: flavor, spec: { vcpu, ram, gpu, gpuType } }): [string, string] => [
    flavor,
    `${flavor} (${vcpu} vCPU, ${ram}${gpu ? `, ${gpu} × ${gpuType}` : ''})`,
  ]);
  // Of the other kinds, the YAML may name a chart, a provider or a peer in their place.
  const required = name === 'MicroVM';
  const guest = (within: string): Field[] => [
    { path: `${within}.image`, label: 'Image', hint: IMAGE_HINT, required },
    { path: `${within}.flavor`, label: 'Flavor', required, options: required ? options : [['', 'None'], ...options] },
  ];
  const own: Record<WorkloadKind['name'], Field[]> = {
    MicroVM: [
      ...guest('spec'),
      { path: 'spec.ports', label: 'Ports', hint: 'To publish, such as 80, 443', parse: listOf(wholeNumber) },
      COMMAND,
    ],
    Function: [
      ...guest('spec'),
      { path: 'spec.port', label: 'Port', hint: 'Where it listens', required: true, parse: wholeNumber },
      ...SCALE,
      COMMAND,
    ],
    Task: [
      ...guest('spec'),
      { path: 'spec.retries', label: 'Retries', hint: 'Default: 0', parse: wholeNumber },
      COMMAND,
    ],
    Model: [
      ...guest('spec.profiles[0]'),
      { path: 'spec.profiles[0].engine', label: 'Engine', options: engines },
      ...SCALE,
      { path: 'spec.weights', label: 'Weights', hint: 'hf://OWNER/NAME, or an https URL', parse: weightSource },
      { path: 'spec.weights[0].sha256', label: 'SHA-256', hint: 'Of the weights, if they are at a URL' },
    ],
  };
  const rest = {
    path: 'spec',
    label: 'Other fields of the spec',
    hint: 'In YAML, as in a manifest',
    multiline: true,
    parse: mapping,
  };
  return [NAME_FIELD, ...own[name], rest];
}

/** A model that runs elsewhere has no profile, though the form always gives an engine. */
function withoutIdleProfile(values: Values): Values {
  const { profiles, ...spec } = Object(values.spec);
  return (spec.external || spec.peer) && !profiles?.[0]?.image ? { ...values, spec } : values;
}

export function CreateWorkload({
  kind,
  project,
  onClose,
}: {
  kind: WorkloadKind;
  project: string;
  onClose(): void;
}): VNode {
  const api = useApi();
  const { data, error } = usePolled<{ items: Flavor[] }>('/api/v1/flavors', 5000);
  const create = async (values: Values): Promise<void> => {
    const { name } = await createRecord<{ name: string }>(
      api,
      collectionPath(kind, project),
      withoutIdleProfile(values),
    );
    location.assign(linkTo('workloads', project, kind.plural, name));
  };
  return (
    <FormDialog
      title={`New ${nounOf(kind)} in ${project}`}
      action="Create"
      fields={fieldsOf(kind, data?.items ?? [])}
      onSubmit={create}
      onClose={onClose}
    >
      {error !== undefined && <Failure error={error} />}
      {data?.items.length === 0 && <Failure error='there is no flavor yet: an admin adds one with "weft flavor set"' />}
    </FormDialog>
  );
}
