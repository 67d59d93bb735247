import { authorizeCall, type Identity, mayCall } from '../control/grants.js';
import type { Caller, EntranceOptions } from '../serving/entrance.js';
import { Callers } from './callers.js';
import type { Services } from './operation.js';

/** Tokens and grants, as the request path asks for them. */
export function invokersOf(services: Services): EntranceOptions['identify'] {
  const { view, tokens } = services;
  const callers = new Callers(services);
  const made = new WeakMap<Identity, Caller>();

  function callerOf(identity: Identity): Caller {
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
  }

  return (headers) => {
    const token = callers.bearerToken({ headers });
    const identity = tokens.known(token);
    if (!identity) return tokens.verify(token).then(callerOf);
    const known = made.get(identity);
    if (known) return known;
    const caller = callerOf(identity);
    made.set(identity, caller);
    return caller;
  };
}
