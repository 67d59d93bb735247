import { once } from 'node:events';
import { createServer } from 'node:http';
import { createServer as createSecureServer } from 'node:https';
import { text } from 'node:stream/consumers';
import { freshAddress } from './scope.js';

export function sendJson(response, status, body, headers = {}) {
  response.writeHead(status, { 'content-type': 'application/json', ...headers }).end(JSON.stringify(body));
}

export function chatEvent(content) {
  return `data: ${JSON.stringify({ object: 'chat.completion.chunk', choices: [{ index: 0, delta: { content } }] })}\n\n`;
}

/** Says which model it was asked for. */
export function answerChat({ fields }, response, headers = {}) {
  if (fields.stream)
    response
      .writeHead(200, { 'content-type': 'text/event-stream' })
      .end(`${chatEvent('I am ')}${chatEvent(fields.model)}data: [DONE]\n\n`);
  else {
    const choices = [{ index: 0, message: { role: 'assistant', content: `I am ${fields.model}` } }];
    sendJson(response, 200, { choices, usage: { prompt_tokens: 3, completion_tokens: 2, total_tokens: 5 } }, headers);
  }
}

/** A provider or a peer on loopback. `calls` and `listings` keep what it was sent; `answer` and `list` can be replaced. */
export async function startProvider(scope, { address = freshAddress(), tls = undefined } = {}) {
  const server = tls ? createSecureServer(tls) : createServer();
  server.keepAliveTimeout = 60_000;
  const provider = {
    origin: '',
    calls: [],
    listings: [],
    models: [],
    answer: answerChat,
    list: (_, response) => sendJson(response, 200, { data: provider.models.map((id) => (id.id ? id : { id })) }),
    stop: () => {
      server.close();
      server.closeAllConnections();
    },
  };
  server.on('request', async (request, response) => {
    const { url, headers, socket } = request;
    const body = await text(request).catch(() => '');
    const call = { url, headers, socket, body, fields: body ? JSON.parse(body) : {}, closed: false };
    response.on('close', () => Object.assign(call, { closed: true }));
    (body ? provider.calls : provider.listings).push(call);
    (body ? provider.answer : provider.list)(call, response);
  });
  await once(server.listen(0, address), 'listening');
  scope.defer(provider.stop);
  provider.origin = `${tls ? 'https' : 'http'}://${address}:${server.address().port}`;
  return provider;
}
