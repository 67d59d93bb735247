// The OpenAPI entries of the routes that src/serving answers.

import type { RouteConfig } from '@hono/zod-openapi';
import { z } from 'zod';
import { problemSchema } from '../resources/messages.js';
import { nameSchema } from '../resources/names.js';
import { DEFAULT_POLL_SECONDS, execAnswerSchema, execRequestSchema, MOST_POLL_SECONDS } from '../resources/nvcf.js';

const anything = { '*/*': { schema: z.string().meta({ format: 'binary' }) } };
const common = {
  tags: ['Invocation'],
  description: 'Needs the role member in the project, or an API key that may invoke.',
  security: [{ bearer: [] }],
};
const requestId = {
  'Weft-Request-Id': z
    .uuid()
    .optional()
    .describe('Stores the call under this id, so that it can be repeated or collected in any DC.'),
};
const poll = {
  'NVCF-POLL-SECONDS': z
    .int()
    .min(0)
    .max(MOST_POLL_SECONDS)
    .optional()
    .describe(`How long to wait before a 202. Default: ${DEFAULT_POLL_SECONDS}.`),
};

function passthroughRoutes(): RouteConfig[] {
  return (['get', 'post', 'put', 'patch', 'delete', 'head', 'options'] as const).map((method) => ({
    ...common,
    operationId: `${method}FunctionPath`,
    method,
    path: '/fn/{project}/{name}/{path}',
    summary: method === 'get' ? 'Call a function, or open a WebSocket to it' : 'Call a function',
    request: {
      params: z.object({
        project: nameSchema,
        name: nameSchema,
        path: z.string().describe('It may hold slashes, and be followed by a query.'),
      }),
      headers: z.object(requestId),
      body: ['post', 'put', 'patch'].includes(method) ? { content: anything } : undefined,
    },
    responses: {
      default: {
        description: "The function's answer; or, with the header Weft-Error, a problem of Weft's",
        content: anything,
      },
    },
  }));
}

function nvcfRoutes(style: 'pexec' | 'exec'): RouteConfig[] {
  const json = (schema: z.ZodType) => ({ 'application/json': { schema } });
  const wrapped = style === 'exec' ? json(execAnswerSchema) : undefined;
  const responses = {
    200: { description: "The function's answer", content: wrapped ?? anything },
    202: { description: 'Stored and under way: poll for the id in NVCF-REQID', content: wrapped },
    default: {
      description: "An error, the function's too",
      content: { 'application/problem+json': { schema: problemSchema } },
    },
  };
  const invoke = (id: string, path: string, params: z.ZodObject): RouteConfig => ({
    ...common,
    operationId: `${style}${id}`,
    method: 'post',
    path: `/v2/nvcf/${style}/functions/${path}`,
    summary: `Call a function as NVIDIA Cloud Functions' ${style} does`,
    request: {
      params,
      headers: z.object({ ...poll, ...requestId }),
      body: { content: wrapped ? json(execRequestSchema) : anything },
    },
    responses,
  });
  return [
    invoke('Function', '{id}', z.object({ id: z.uuid() })),
    invoke('FunctionVersion', '{id}/versions/{version}', z.object({ id: z.uuid(), version: z.uuid() })),
    {
      ...common,
      operationId: `${style}Status`,
      method: 'get',
      path: `/v2/nvcf/${style}/status/{requestId}`,
      summary: 'Wait for the result of a stored call',
      request: { params: z.object({ requestId: z.uuid() }), headers: z.object(poll) },
      responses,
    },
  ];
}

export function invocationRoutes(): RouteConfig[] {
  return [...passthroughRoutes(), ...nvcfRoutes('pexec'), ...nvcfRoutes('exec')];
}
