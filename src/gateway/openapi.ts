import { OpenAPIHono, type RouteConfig } from '@hono/zod-openapi';
import { z } from 'zod';
import { problemSchema } from '../resources/messages.js';
import { nameSchema } from '../resources/names.js';
import { invocationRoutes } from './invocation-api.js';
import { openAiRoutes } from './openai-api.js';
import type { Operation } from './operation.js';
import { requestHeaders } from './request-input.js';

const accessNotes: Record<Operation['access'], string> = {
  public: 'Needs no token.',
  'signed-in': 'Needs any valid token.',
  viewer: 'Needs the role viewer in the project.',
  member: 'Needs the role member in the project.',
  admin: 'Needs the role admin in the project.',
  'cluster-admin': 'Needs a cluster admin.',
  'join-token': "Needs the host's join token.",
  'host-key': "Needs a JWT that is signed with the host's own key.",
};

function headersOf({ access, method, keepsNoAnswer, headers = [] }: Operation): (keyof typeof requestHeaders)[] {
  if (access === 'public') return [...headers];
  const keyed = method === 'get' || keepsNoAnswer ? [] : (['Idempotency-Key', 'Weft-Idempotency-Seconds'] as const);
  return [...keyed, 'Weft-Min-Revision', 'Weft-Request-Id', ...headers];
}

const ANSWER_HEADERS = {
  'Weft-Revision': 'Send the highest that you have seen as Weft-Min-Revision, to read your own writes in any DC.',
  'Weft-Stale': 'Only from a gateway that has lost the quorum: for how many seconds.',
  ETag: 'Only with one record. It is for If-Match.',
};

const answerHeaders = Object.fromEntries(
  Object.keys(ANSWER_HEADERS).map((name) => [name, { $ref: `#/components/headers/${name}` }]),
);

function describeOperation(operation: Operation): RouteConfig {
  const { id, tag, method, path, summary, access, query, body, upload } = operation;
  const parameters = [...path.matchAll(/\{(\w+)\}/g)].map(([, name]) => [name, nameSchema]);
  const headers = headersOf(operation).map((name) => [name, requestHeaders[name].optional()]);
  const answers = Object.entries(operation.answers)
    .filter(([, answer]) => answer)
    .map(([status, answer]) => {
      const { description, schema, stream } = answer ?? {};
      const content = {
        ...(schema && { 'application/json': { schema } }),
        ...(stream && { [stream]: { schema: z.string() } }),
      };
      return [status, { description, headers: answerHeaders, content: schema || stream ? content : undefined }];
    });
  return {
    operationId: id,
    tags: [tag],
    method,
    path,
    summary,
    description: accessNotes[access],
    security: access === 'public' ? [] : [{ bearer: [] }],
    request: {
      params: z.object(Object.fromEntries(parameters)),
      query,
      headers: z.object(Object.fromEntries(headers)),
      body: upload
        ? { required: true, content: { [upload]: { schema: z.string().meta({ format: 'binary' }) } } }
        : body && { required: !body.safeParse({}).success, content: { 'application/json': { schema: body } } },
    },
    responses: {
      ...Object.fromEntries(answers),
      default: { description: 'An error', content: { 'application/problem+json': { schema: problemSchema } } },
    },
  };
}

export function describeApi(operations: readonly Operation[]): object {
  const app = new OpenAPIHono();
  app.openAPIRegistry.registerComponent('securitySchemes', 'bearer', {
    type: 'http',
    scheme: 'bearer',
    bearerFormat: 'JWT',
  });
  for (const [name, description] of Object.entries(ANSWER_HEADERS))
    app.openAPIRegistry.registerComponent('headers', name, { description, schema: { type: 'string' } });
  for (const route of [...operations.map(describeOperation), ...invocationRoutes(), ...openAiRoutes()])
    app.openAPIRegistry.registerPath(route);
  const description = 'Every answer carries Weft-Request-Id, which names the call in logs, events and the audit log.';
  return app.getOpenAPI31Document({
    openapi: '3.1.0',
    info: { title: 'Weft', version: 'v1', description, license: { name: 'Apache-2.0' } },
  });
}
