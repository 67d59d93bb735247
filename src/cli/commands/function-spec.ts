// What "weft function deploy" makes of its options and of the spec that is there.

import { foreignFields } from '../../resources/chart.js';
import { invalidField, quote } from '../../resources/errors.js';
import { type FunctionRecord, functionKind } from '../../resources/function.js';
import { mergedValues } from './charts.js';
import { type Fields, isField, merged, mergedSecrets, without } from './spec-edits.js';
import { specOf, type TemplateOptions, templateOf } from './template.js';

type Spec = FunctionRecord['spec'];

export interface SpecOptions extends Partial<TemplateOptions> {
  service?: string;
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
export function specToDeploy(
  before: Spec | undefined,
  options: SpecOptions,
  command: string[],
  named: Partial<Pick<Spec, 'chart' | 'values'>> = {},
): Spec {
  const hasChart = named.chart !== undefined || (options.image === undefined && before?.chart !== undefined);
  // What went with its image is dropped when it gets a chart, and the other way round.
  const old: Partial<Spec> = foreignFields(hasChart).reduce(without, { ...before });
  const { image = old.image, flavor = old.flavor, service = old.service, port = old.port, unset = [] } = options;
  const missing = Object.entries(hasChart ? { service, port } : { image, flavor, port }).flatMap(([name, value]) =>
    value === undefined ? [`--${name}`] : [],
  );
  if (missing.length > 0) throw invalidField(missing.join(', '), 'must be given for a new function');
  const { protocol, path, min, max, concurrency, idle, drainTime, snapshot, rateLimit, callerRateLimit } = options;
  const template = templateOf(options, command);
  unset.forEach(checkUnset);
  const given = {
    ...template,
    chart: named.chart,
    service: options.service,
    ...{ port, protocol, path, drainTime, rateLimit, callerRateLimit },
    secrets: mergedSecrets(unset.includes('secrets') ? [] : old.secrets, template.secrets),
    azs: options.az,
    timeout: options.callTimeout,
    snapshot: snapshot || undefined,
    health: { path: options.health, startTime: options.startTime },
    scale: { min, max, concurrency, idle },
  };
  const kept: Fields = [...unset, ...(snapshot === false ? ['snapshot'] : [])].reduce(without, { ...old });
  const values = named.values ? mergedValues(Object(kept.values), named.values) : kept.values;
  return specOf(functionKind.spec, { ...merged(kept, given), values });
}
