import { z } from 'zod';
import { requireProject } from '../control/grants.js';
import { acquireSchema, grantSchema, heldLockSchema, leaseSchema } from '../resources/lock.js';
import { nameSchema } from '../resources/names.js';
import type { Operation } from './operation.js';
import { checkedField, readQuerySchema } from './request-input.js';

const LOCKS = '/api/v1/projects/{project}/locks';

export function lockRoutes(): Operation[] {
  const post = { tag: 'Lock', method: 'post', access: 'member' } as const;
  const withLease = (op: 'renew' | 'release', summary: string, schema: z.ZodType): Operation => ({
    ...post,
    id: `${op}Lock`,
    path: `${LOCKS}/{name}/${op}`,
    summary: `${summary}. 409 if the lease has ended`,
    body: leaseSchema,
    answers: { 200: { description: 'Done', schema } },
    handle: async ({ project, name, body, write }) => write({ op, project, name, ...(await body(leaseSchema)) }),
  });
  return [
    {
      id: 'listLocks',
      tag: 'Lock',
      method: 'get',
      path: LOCKS,
      summary: 'List the locks that are held',
      access: 'viewer',
      query: readQuerySchema,
      answers: { 200: { description: 'In order of name', schema: z.object({ items: z.array(heldLockSchema) }) } },
      handle: ({ services: { view }, project }) => {
        requireProject(view, project);
        const items = [...view.ordered('locks', `${project}/`)].map(
          ({ row: { name, holder, ttl, acquiredAt }, revision }) => {
            return { name, holder, ttl, acquiredAt, fencingToken: String(revision) };
          },
        );
        return { status: 200, body: { items } };
      },
    },
    {
      ...post,
      id: 'acquireLock',
      path: `${LOCKS}/{name}/acquire`,
      summary: 'Take a lock. 409 if it is held',
      body: acquireSchema,
      answers: { 200: { description: 'Yours for `ttl`, counted from when you sent the request', schema: grantSchema } },
      handle: async ({ project, name, body, write }) => {
        checkedField('name', nameSchema, name);
        return write({ op: 'acquire', project, name, ...(await body(acquireSchema)) });
      },
    },
    withLease('renew', 'Keep a lock for another `ttl`', grantSchema),
    withLease('release', 'Give a lock up', z.object({})),
  ];
}
