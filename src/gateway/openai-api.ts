// The OpenAPI entries of the routes that src/inference answers.

import type { RouteConfig } from '@hono/zod-openapi';
import { z } from 'zod';
import { type ModelRoute, modelRoutes } from '../inference/model-call.js';

const json = (schema: z.ZodType) => ({ 'application/json': { schema } });
const name = z.string().describe('PROJECT/NAME, or a name or an alias that only one of your projects has.');
const entry = z.object({
  id: z.string().describe('PROJECT/NAME.'),
  object: z.literal('model'),
  created: z.int(),
  owned_by: z.string().describe('Its project.'),
  aliases: z.array(z.string()),
  weft_via: z
    .array(z.string())
    .optional()
    .describe('For a peer, which sends Weft-Via: the clusters that a call would pass.'),
});
const error = z.object({ message: z.string(), type: z.string(), param: z.string().nullable(), code: z.unknown() });
const failure = { default: { description: "An error, in OpenAI's form", content: json(z.object({ error })) } };
const common = {
  tags: ['OpenAI'],
  description: 'Needs the role member in the project, or an API key that may invoke.',
  security: [{ bearer: [] }],
};

const operations: Record<ModelRoute, { operationId: string; summary: string }> = {
  'chat/completions': { operationId: 'createChatCompletion', summary: 'Continue a chat' },
  completions: { operationId: 'createCompletion', summary: 'Continue a text' },
  embeddings: { operationId: 'createEmbeddings', summary: 'Turn texts into vectors' },
  'images/generations': { operationId: 'generateImages', summary: 'Make images from a prompt' },
};

export function openAiRoutes(): RouteConfig[] {
  const list = z.object({ object: z.literal('list'), data: z.array(entry) });
  const body = z
    .looseObject({ model: name, stream: z.boolean().nullish() })
    .describe("OpenAI's. Other fields are passed on as they are.");
  const tags = z.string().optional().describe('Up to 8, with commas between them. Usage can be grouped by them.');
  return [
    {
      ...common,
      operationId: 'listOfferedModels',
      method: 'get',
      path: '/v1/models',
      summary: 'List the models that you may use',
      responses: {
        200: { description: 'Those at zero too, and none that is withdrawn', content: json(list) },
        ...failure,
      },
    },
    {
      ...common,
      operationId: 'getOfferedModel',
      method: 'get',
      path: '/v1/models/{model}',
      summary: 'Look up a model that you may use',
      request: { params: z.object({ model: name }) },
      responses: { 200: { description: 'The model', content: json(entry) }, ...failure },
    },
    ...modelRoutes.map(
      (route): RouteConfig => ({
        ...common,
        ...operations[route],
        method: 'post',
        path: `/v1/${route}`,
        request: { headers: z.object({ 'Weft-Tags': tags }), body: { required: true, content: json(body) } },
        responses: {
          200: {
            description: 'The answer of the model that the header Weft-Model names',
            content: { ...json(z.looseObject({})), 'text/event-stream': { schema: z.string() } },
          },
          ...failure,
        },
      }),
    ),
  ];
}
