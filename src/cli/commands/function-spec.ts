// What "weft function deploy" makes of its options and of the spec that is there.

import { invalidField, quote } from '../../resources/errors.js';
import { type FunctionRecord, functionKind } from '../../resources/function.js';
import { specOf, type TemplateOptions, templateOf } from './template.js';

type Spec = FunctionRecord['spec'];

export interface SpecOptions extends Partial<TemplateOptions> {
  port?: number;
  protocol?: string;
  path?: string;
  health?: string;
  startTime?: string;
  min?: number;
  max?: number;
  concurrency?: number;
  idle?: string;
  callTimeout?: string;
  drainTime?: string;
  az?: string[];
  snapshot?: boolean;
  rateLimit?: string;
  callerRateLimit?: string;
  unset?: string[];
}

function isMap(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

function merged(old: unknown, given: unknown): unknown {
  if (!isMap(old) || !isMap(given)) return given ?? old;
  const fields = new Map(Object.entries(old));
  for (const [key, value] of Object.entries(given)) fields.set(key, merged(fields.get(key), value));
  return Object.fromEntries(fields);
}

/** A field that is absent already is no error, so that the same command can be run again. */
function without(spec: Record<string, unknown>, field: string): Record<string, unknown> {
  // Only at the first dot: a label's key may hold more.
  const [, top = '', key] = /^([^.]*)(?:\.(.*))?$/s.exec(field) ?? [];
  const { shape } = functionKind.spec;
  const inner = top === 'scale' || top === 'health' ? shape[top].unwrap().shape : undefined;
  const isKnown = key === undefined || (inner ? Object.hasOwn(inner, key) : ['env', 'hostSelector'].includes(top));
  if (!Object.hasOwn(shape, top) || !isKnown)
    throw invalidField('--unset', `a function's spec has no field ${quote(field)}`);
  const map = spec[top];
  const rest = key !== undefined && isMap(map) ? Object.entries(map).filter(([name]) => name !== key) : [];
  return { ...spec, [top]: rest.length > 0 ? Object.fromEntries(rest) : undefined };
}

/** Maps are changed key by key, and secrets target by target. Any other list is replaced. */
export function specToDeploy(old: Spec | undefined, options: SpecOptions, command: string[]): Spec {
  const { image = old?.image, flavor = old?.flavor, port = old?.port, unset = [] } = options;
  if (image === undefined || flavor === undefined || port === undefined) {
    const missing = Object.entries({ image, flavor, port }).flatMap(([name, value]) =>
      value === undefined ? [`--${name}`] : [],
    );
    throw invalidField(missing.join(', '), 'must be given for a new function');
  }
  const { protocol, path, min, max, concurrency, idle, drainTime, snapshot, rateLimit, callerRateLimit } = options;
  const template = templateOf({ ...options, image, flavor }, command);
  const targets = template.secrets?.map(({ env, file }) => env ?? file) ?? [];
  const otherSecrets = unset.includes('secrets')
    ? []
    : (old?.secrets ?? []).filter(({ env, file }) => !targets.includes(env ?? file));
  const given = {
    ...template,
    ...{ port, protocol, path, drainTime, rateLimit, callerRateLimit },
    secrets: template.secrets && [...otherSecrets, ...template.secrets],
    azs: options.az,
    timeout: options.callTimeout,
    snapshot: snapshot || undefined,
    health: { path: options.health, startTime: options.startTime },
    scale: { min, max, concurrency, idle },
  };
  const kept = [...unset, ...(snapshot === false ? ['snapshot'] : [])].reduce(without, { ...old });
  return specOf(functionKind.spec, Object(merged(kept, given)));
}
