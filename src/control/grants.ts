import type { State } from '../raft-view/state.js';
import { quote, WeftError } from '../resources/errors.js';
import { type Access, type Role, roles } from '../resources/kind.js';
import type { Tables } from '../resources/stored.js';
import { HASHED_USER_NAME } from '../resources/user.js';

/** A caller whose token was verified. */
export interface Identity {
  /** The name of its User record. */
  user: string;
  issuer: string;
  subject: string;
  /** Only if the issuer has verified it. */
  email?: string | undefined;
  groups: string[];
  admin: boolean;
}

export interface Need {
  access: Access;
  project?: string | undefined;
}

/** The shape of `member` says what it is compared with, so that nobody can choose a subject that passes for another. */
export function namesUser(member: string | undefined, { user, subject, email }: Partial<Identity>): boolean {
  if (member?.includes('@')) return member.toLowerCase() === email?.toLowerCase();
  return member !== undefined && member === (HASHED_USER_NAME.test(member) ? user : subject);
}

/** The strongest role that the token's groups or the project's members give. */
export function roleIn(identity: Identity, project: Tables['projects']): Role | undefined {
  if (identity.admin) return 'admin';
  const { groups } = identity;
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
export function authorize(state: State, identity: Identity, { access, project }: Need): void {
  if (identity.admin || access === 'signed-in') return;
  const record = project === undefined ? undefined : state.get('projects', project)?.row;
  const role = record && roleIn(identity, record);
  if (project !== undefined && !role) throw noSuch('project', project);
  if (access === 'cluster-admin' || !role)
    throw new WeftError('forbidden', 'only a cluster admin (the group weft:admin) may do this');
  if (roles.indexOf(role) < roles.indexOf(access)) {
    throw new WeftError('forbidden', `this needs the role ${access} in the project ${project}, and you are a ${role}`);
  }
}

export function requireProject(state: State, project: string | undefined): void {
  if (project !== undefined && !state.get('projects', project)) throw noSuch('project', project);
}
