import OpenAI from 'openai';
import { Agent, fetch } from 'undici';

/** The official client, for the gateway at `origin`. It does not retry, unless `options` say so. */
export function openAiClient(scope, { origin, ca }, apiKey, options = {}) {
  const dispatcher = new Agent({ connect: { ca } });
  scope.defer(() => dispatcher.destroy());
  return new OpenAI({
    baseURL: `${origin}/v1`,
    apiKey,
    maxRetries: 0,
    fetch,
    fetchOptions: { dispatcher },
    ...options,
  });
}
