import type { State } from '../raft-view/state.js';
import { hasExpired, type KeyRole } from '../resources/api-key.js';
import { quote, WeftError } from '../resources/errors.js';
import { type Access, type Role, roles } from '../resources/kind.js';
import { kinds } from '../resources/kinds.js';
import { recordId, type Tables } from '../resources/stored.js';
import type { StoredApiKey } from '../resources/stored-api-key.js';
import { HASHED_USER_NAME } from '../resources/user.js';
import { CLUSTER_ISSUER } from '../runtime/pki.js';

/** A caller whose token was verified. */
export interface Identity {
  /** The name of its User record, or `api-key/PROJECT/NAME`, which no user can have. */
  user: string;
  issuer: string;
  subject: string;
  /** Only if the issuer has verified it. */
  email?: string | undefined;
  groups: string[];
  admin: boolean;
  /** Set if the token is an API key. `role` is as it was when the token was verified. */
  apiKey?: { project: string; name: string; uid: string; role: KeyRole } | undefined;
}

/** What to show people in place of a user name that is a hash. Like an API key's name, it can be no user's name. */
export function knownAs({ user, issuer, subject, email }: Identity): string | undefined {
  if (issuer === CLUSTER_ISSUER) return `cluster-token/${subject}`.slice(0, 254);
  return email?.includes('@') && HASHED_USER_NAME.test(user) ? email.slice(0, 254) : undefined;
}

export interface Need {
  access: Access;
  project?: string | undefined;
  /** Whether `signed-in` takes in a key that may only invoke. */
  forInvokers?: boolean | undefined;
}

/** `subject` is new for a new key of an old name, which so inherits no stored answers. */
export function identityOfKey({ project = '', name, spec, internal: { uid } }: StoredApiKey): Identity {
  return {
    user: `api-key/${project}/${name}`,
    issuer: 'weft:api-key',
    subject: `api-key/${project}/${name}/${uid}`,
    groups: [],
    admin: false,
    apiKey: { project, name, uid, role: spec.role },
  };
}

/** The caller's key as it is in `state`, or why it is no longer good. Undefined for a caller that is no key. */
function currentKey(state: State, { apiKey }: Identity): StoredApiKey | 'was revoked' | 'has expired' | undefined {
  if (!apiKey) return undefined;
  const key = state.get('api-keys', recordId(apiKey))?.row;
  if (key?.internal.uid !== apiKey.uid) return 'was revoked';
  return hasExpired(key.spec) ? 'has expired' : key;
}

/** Throws if the caller is a key that is no longer good. */
export function checkKey(state: State, identity: Identity): StoredApiKey | undefined {
  const key = currentKey(state, identity);
  if (typeof key === 'string') throw new WeftError('unauthenticated', `the API key ${key}`);
  return key;
}

/** The shape of `member` says what it is compared with, so that nobody can choose a subject that passes for another. */
export function namesUser(member: string | undefined, { user, subject, email }: Partial<Identity>): boolean {
  if (member?.includes('@')) return member.toLowerCase() === email?.toLowerCase();
  return member !== undefined && member === (HASHED_USER_NAME.test(member) ? user : subject);
}

/** The strongest role that the token's groups or the project's members give. */
export function roleIn(identity: Identity, project: Tables['projects']): Role | undefined {
  if (identity.admin) return 'admin';
  const { groups, apiKey } = identity;
  if (apiKey) return apiKey.project === project.name && apiKey.role !== 'invoker' ? apiKey.role : undefined;
  const listed = (project.spec.members ?? []).filter(({ user, group }) =>
    group === undefined ? namesUser(user, identity) : groups.includes(group),
  );
  return roles.findLast(
    (role) => groups.includes(`weft:project:${project.name}:${role}`) || listed.some((member) => member.role === role),
  );
}

export function noSuch(noun: string, name: string): WeftError {
  return new WeftError('not_found', `there is no ${noun} ${quote(name)}`);
}

/** Throws unless `identity` may. A project that it has no role in looks like one that does not exist. */
export function authorize(state: State, identity: Identity, { access, project, forInvokers }: Need): void {
  const key = checkKey(state, identity);
  if (key?.spec.role === 'invoker' && !forInvokers && (project === undefined || project === key.project))
    throw new WeftError('forbidden', 'this API key may only invoke functions and models');
  if (identity.admin || access === 'signed-in') return;
  const record = project === undefined ? undefined : state.get('projects', project)?.row;
  const role = record && roleIn(key ? identityOfKey(key) : identity, record);
  if (project !== undefined && !role) throw noSuch('project', project);
  if (access === 'cluster-admin' || !role)
    throw new WeftError('forbidden', 'only a cluster admin (the group weft:admin) may do this');
  if (roles.indexOf(role) < roles.indexOf(access)) {
    throw new WeftError('forbidden', `this needs the role ${access} in the project ${project}, and you are a ${role}`);
  }
}

/** Without a name it stands for any. */
export interface Callable {
  plural: 'functions' | 'models';
  project: string;
  name: string | undefined;
}

function keyMayCall({ spec }: StoredApiKey, { plural, name }: Callable): boolean {
  if (!spec.functions && !spec.models) return spec.role !== 'viewer';
  return name === undefined ? spec[plural] !== undefined : (spec[plural]?.includes(name) ?? false);
}

/** Throws unless `identity` may call it. It does not say whether there is one. */
export function authorizeCall(state: State, identity: Identity, callable: Callable): void {
  const { plural, project, name = '' } = callable;
  const key = checkKey(state, identity);
  if (key?.spec.role !== 'invoker' || key.project !== project)
    authorize(state, identity, { access: 'member', project });
  else if (!keyMayCall(key, callable))
    throw new WeftError('forbidden', `this API key may not invoke the ${kinds[plural].noun} ${quote(name)}`);
}

export function mayCall(state: State, identity: Identity, callable: Callable): boolean {
  const key = currentKey(state, identity);
  if (key) return typeof key !== 'string' && key.project === callable.project && keyMayCall(key, callable);
  const record = state.get('projects', callable.project)?.row;
  const role = record && roleIn(identity, record);
  return role === 'member' || role === 'admin';
}

export function requireProject(state: State, project: string | undefined): void {
  if (project !== undefined && !state.get('projects', project)) throw noSuch('project', project);
}
