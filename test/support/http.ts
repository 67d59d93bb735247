import { createParser } from 'eventsource-parser';
import { Agent, request } from 'undici';

/** Plain HTTP calls to one gateway, with none of the client's retries. */
export function httpClient(scope, origin, ca, defaultToken) {
  const dispatcher = new Agent({ connect: { ca } });
  scope.defer(() => dispatcher.destroy());
  const open = (method, path, { token = defaultToken, body, raw, headers, signal } = {}) =>
    request(origin + (/^\/(healthz|readyz|\.well|api|console\/|fn\/|v[12]\/)/.test(path) ? path : `/api/v1${path}`), {
      method,
      dispatcher,
      signal,
      headers: { authorization: token ? `Bearer ${token}` : undefined, ...headers },
      body: raw ?? (body && JSON.stringify(body)),
    });

  async function call(method, path, options?) {
    const { statusCode: status, headers, body } = await open(method, path, options);
    const text = await body.text();
    return { status, headers, text, body: text && /json/.test(headers['content-type']) ? JSON.parse(text) : undefined };
  }

  call.watch = async (path, options?) => {
    const { statusCode: status, body } = await open('GET', path, options);
    const watch = { status, events: [], comments: [], ended: false, close: () => body.destroy() };
    const parser = createParser({
      onEvent: ({ event, id, data }) => watch.events.push({ event, id, name: JSON.parse(data).name }),
      onComment: (comment) => watch.comments.push(comment),
    });
    body.on('data', (chunk) => parser.feed(String(chunk)));
    body.on('error', () => {}).on('close', () => Object.assign(watch, { ended: true }));
    return watch;
  };
  return call;
}
