// Routes about the appliance and the caller, not about records.

import { z } from 'zod';
import { roleIn } from '../control/grants.js';
import { WeftError } from '../resources/errors.js';
import { type Caller, callerSchema, clusterSchema, type WellKnown, wellKnownSchema } from '../resources/messages.js';
import type { Call, Operation } from './operation.js';
import { readQuerySchema } from './request-input.js';

function describeCaller({ identity, services }: Call): Caller {
  const { user, subject, email, groups, admin, apiKey } = identity;
  const grants = [...services.view.ordered('projects')].flatMap(({ id, row }) => {
    const role = roleIn(identity, row);
    return role ? [[id, role]] : [];
  });
  return {
    user,
    subject,
    email,
    groups,
    admin,
    projects: Object.fromEntries(grants),
    apiKey: apiKey && { project: apiKey.project, name: apiKey.name, role: apiKey.role },
  };
}

export function clusterRoutes(openApiDocument: () => object): Operation[] {
  const get = (
    id: string,
    path: string,
    access: Operation['access'],
    summary: string,
    schema: z.ZodType,
    body: (call: Call) => object,
  ): Operation => ({
    id,
    tag: 'Cluster',
    method: 'get',
    path,
    summary,
    access,
    query: access === 'public' ? undefined : readQuerySchema,
    answers: { 200: { description: 'OK', schema } },
    handle: (call) => ({ status: 200, body: body(call) }),
  });
  const okSchema = z.object({ status: z.literal('ok') });
  return [
    get('getHealth', '/healthz', 'public', 'Whether the process is alive', okSchema, () => ({ status: 'ok' })),
    get(
      'getReadiness',
      '/readyz',
      'public',
      'Whether this appliance is in touch with a quorum, and is not stopping; 503 if not',
      okSchema,
      ({ services }) => {
        if (!services.view.fresh) throw new WeftError('no_quorum', 'this appliance is not in touch with a quorum');
        const { members, answeredBy } = services.cluster();
        if (!members.some(({ name, healthy }) => name === answeredBy && healthy))
          throw new WeftError('unavailable', 'this appliance is starting or stopping');
        return { status: 'ok' };
      },
    ),
    get(
      'getWellKnown',
      '/.well-known/weft',
      'public',
      'How to sign in, and where hosts connect',
      wellKnownSchema,
      ({ services }): WellKnown => {
        const { oidc, ports, zone } = services.config;
        return {
          issuer: oidc.issuer,
          clientId: oidc.clientId,
          audience: oidc.audience,
          scopes: oidc.scopes,
          nodePort: ports.node,
          zone,
        };
      },
    ),
    get('getOpenApi', '/api/v1/openapi.json', 'public', 'This document', z.looseObject({}), openApiDocument),
    get('getCluster', '/api/v1/cluster', 'signed-in', 'The DCs and their leader', clusterSchema, ({ services }) =>
      services.cluster(),
    ),
    {
      ...get(
        'getCaller',
        '/api/v1/whoami',
        'signed-in',
        'Who the token names, and its grants',
        callerSchema,
        describeCaller,
      ),
      forInvokers: true,
    },
  ];
}
