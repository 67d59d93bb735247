import { isDeepStrictEqual } from 'node:util';
import type { State } from '../raft-view/state.js';
import { invalidField, listSome, quote } from '../resources/errors.js';
import type { RegistryAccess } from '../resources/image-source.js';
import { secretKind } from '../resources/secret.js';
import { recordId, type Tables } from '../resources/stored.js';
import type { Template } from '../resources/template.js';
import { validate } from '../resources/validation.js';
import { type Keyring, randomId, seal, unseal } from '../runtime/secrets.js';
import type { Policy } from './commands.js';
import { type Incoming, relabelled, revise } from './revise.js';
import { modelsUsing, usersOf } from './templates.js';

type Values = Record<string, string>;

function open(keyring: Keyring, secret: Tables['secrets']): Values {
  return JSON.parse(unseal(keyring, secret.internal.data, `secrets/${recordId(secret)}`));
}

export function valuesOf(
  state: State,
  keyring: Keyring,
  project: string | undefined,
  name: string,
): Values | undefined {
  const secret = state.get('secrets', `${project}/${name}`)?.row;
  return secret && open(keyring, secret);
}

/** The values are sealed, and kept out of the spec, so that no answer, event or diff can hold them. */
export function admitSecret(
  _state: State,
  incoming: Incoming,
  old: Tables['secrets'] | undefined,
  { keyring }: Policy,
): Tables['secrets'] {
  const { data } = validate(secretKind.spec, incoming.spec);
  const secret = revise(secretKind, { ...incoming, spec: {} }, old);
  if (old && (!data || isDeepStrictEqual(data, open(keyring, old)))) return relabelled(old, secret);
  if (!data) throw invalidField('spec.data', 'is required for a new secret');
  const generation = (old?.generation ?? 0) + 1;
  return {
    ...secret,
    generation,
    status: { ...secret.status, observedGeneration: generation, keys: Object.keys(data).sort() },
    internal: {
      ...secret.internal,
      tag: randomId(),
      data: seal(keyring, JSON.stringify(data), `secrets/${recordId(secret)}`),
    },
  };
}

export function usersOfSecret(state: State, { project = '', name }: Tables['secrets']): string[] {
  const users = usersOf(
    state,
    project,
    ({ pullSecret, secrets = [] }) => pullSecret === name || secrets.some((use) => use.name === name),
  );
  return [...new Set([...users, ...modelsUsing(state, project, ({ token }) => token?.name === name)])];
}

export function checkSecretKey(
  state: State,
  project: string | undefined,
  field: string,
  name: string,
  key: string,
): void {
  const keys = state.get('secrets', `${project}/${name}`)?.row.status.keys;
  if (!keys) throw invalidField(field, `there is no secret ${quote(name)} in project ${project}`);
  if (!keys.includes(key))
    throw invalidField(field, `secret ${name} has no key ${quote(key)}; its keys are: ${listSome(keys)}`);
}

/** Throws unless every secret that the template names is there, with its keys. `at` is the template's own field. */
export function checkSecrets(
  state: State,
  { project, spec }: { project?: string | undefined; spec: Template },
  at = 'spec',
): void {
  const { secrets = [], pullSecret } = spec;
  for (const [index, { name, key }] of secrets.entries())
    checkSecretKey(state, project, `${at}.secrets[${index}]`, name, key);
  if (pullSecret)
    for (const key of ['username', 'password']) checkSecretKey(state, project, `${at}.pullSecret`, pullSecret, key);
}

export function credentialsOf({ username, password }: Values = {}): RegistryAccess['credentials'] {
  // A value from a file mostly ends with a newline.
  return username && password ? { username: username.trim(), password: password.replace(/\r?\n$/, '') } : undefined;
}
