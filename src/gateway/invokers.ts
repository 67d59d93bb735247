import { authorizeCall, mayCall } from '../control/grants.js';
import type { Caller } from '../serving/entrance.js';
import { Callers } from './callers.js';
import type { Services } from './operation.js';

/** Tokens and grants, as the request path asks for them. */
export function invokersOf(services: Services): (authorization: string | undefined) => Promise<Caller> {
  const { view, tokens } = services;
  const callers = new Callers(services);
  return async (authorization) => {
    const identity = await tokens.verify(callers.bearerToken({ headers: { authorization } }));
    return {
      name: identity.user,
      subject: identity.subject,
      authorize: (project, name) => authorizeCall(view, identity, { plural: 'functions', project, name }),
      // A function that is gone has no name that a key could list.
      mayCollect: (project, pool) =>
        mayCall(view, identity, {
          plural: 'functions',
          project,
          name: pool && (view.get('pools', pool)?.row.owner.name ?? ''),
        }),
      project: identity.apiKey?.project,
      mayUseModel: (project, name) => mayCall(view, identity, { plural: 'models', project, name }),
      authorizeModel: (project, name) => authorizeCall(view, identity, { plural: 'models', project, name }),
    };
  };
}
