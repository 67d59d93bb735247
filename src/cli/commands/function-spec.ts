// What "weft function deploy" makes of its options and of the spec that is there.

import { invalidField, quote } from '../../resources/errors.js';
import { type FunctionRecord, functionKind } from '../../resources/function.js';
import { isField, merged, mergedSecrets, without } from './spec-edits.js';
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

function checkUnset(field: string): void {
  const { shape } = functionKind.spec;
  if (!isField(field, shape, { scale: shape.scale.unwrap().shape, health: shape.health.unwrap().shape }))
    throw invalidField('--unset', `a function's spec has no field ${quote(field)}`);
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
  unset.forEach(checkUnset);
  const given = {
    ...template,
    ...{ port, protocol, path, drainTime, rateLimit, callerRateLimit },
    secrets: mergedSecrets(unset.includes('secrets') ? [] : old?.secrets, template.secrets),
    azs: options.az,
    timeout: options.callTimeout,
    snapshot: snapshot || undefined,
    health: { path: options.health, startTime: options.startTime },
    scale: { min, max, concurrency, idle },
  };
  const kept = [...unset, ...(snapshot === false ? ['snapshot'] : [])].reduce(without, { ...old });
  return specOf(functionKind.spec, merged(kept, given));
}
