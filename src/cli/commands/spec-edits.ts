// How "set" and "deploy" change only what is given.

import type { Collection } from '../../client/collection.js';
import { codeOf } from '../../resources/errors.js';
import type { Kind, PutBody, RecordOf } from '../../resources/kind.js';
import type { Template } from '../../resources/template.js';
import { isMapping } from '../../runtime/loose-input.js';

const MOST_ATTEMPTS = 20;

export type Fields = Record<string, unknown>;

export function given(fields: object): object {
  return Object.fromEntries(Object.entries(fields).filter(([, value]) => value !== undefined));
}

/** Maps are changed key by key. Anything else is replaced, unless it is given as undefined. */
export function merged(old: Fields, given: object): Fields {
  const fields = new Map(Object.entries(old));
  for (const [key, value] of Object.entries(given)) {
    const earlier = fields.get(key);
    fields.set(key, isMapping(earlier) && isMapping(value) ? merged(earlier, value) : (value ?? earlier));
  }
  return Object.fromEntries(fields);
}

/** Only at the first dot: a label's key may hold more. */
function partsOf(field: string): [string, string | undefined] {
  const [, top = '', key] = /^([^.]*)(?:\.(.*))?$/s.exec(field) ?? [];
  return [top, key];
}

/** Whether `--unset` may name `field`. `inner` has the shapes of those fields that are objects. */
export function isField(field: string, shape: object, inner: Record<string, object> = {}): boolean {
  const [top, key] = partsOf(field);
  if (!Object.hasOwn(shape, top)) return false;
  return key === undefined || ['env', 'hostSelector'].includes(top) || Object.hasOwn(inner[top] ?? {}, key);
}

/** A field that is absent already is no error, so that the same command can be run again. */
export function without(spec: Fields, field: string): Fields {
  const [top, key] = partsOf(field);
  const map = spec[top];
  const rest = key !== undefined && isMapping(map) ? Object.entries(map).filter(([name]) => name !== key) : [];
  return { ...spec, [top]: rest.length > 0 ? Object.fromEntries(rest) : undefined };
}

/** Secrets are changed target by target. */
export function mergedSecrets(old: Template['secrets'], given: Template['secrets']): Template['secrets'] {
  const targets = given?.map(({ env, file }) => env ?? file) ?? [];
  return given && [...(old ?? []).filter(({ env, file }) => !targets.includes(env ?? file)), ...given];
}

/** Creates the record or changes it, and starts over if someone else got in between. */
export async function writeSpec<K extends Kind>(
  collection: Collection<K>,
  name: string,
  labels: Record<string, string> | undefined,
  specFrom: (old: RecordOf<K> | undefined) => PutBody<K>['spec'],
): Promise<RecordOf<K>> {
  for (let attempt = 1; ; attempt++) {
    const old = await collection
      .read(name)
      .catch((error) => (codeOf(error) === 'not_found' ? undefined : Promise.reject(error)));
    const body = { spec: specFrom(old?.record), labels: { ...old?.record.labels, ...labels } };
    try {
      return await collection.put(name, body, old ? { ifMatch: old.etag } : { createOnly: true });
    } catch (error) {
      if (codeOf(error) !== 'precondition_failed' || attempt === MOST_ATTEMPTS) throw error;
    }
  }
}
