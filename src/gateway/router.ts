import type { IncomingMessage } from 'node:http';
import { RegExpRouter } from 'hono/router/reg-exp-router';
import { SmartRouter } from 'hono/router/smart-router';
import { TrieRouter } from 'hono/router/trie-router';
import { quote, WeftError } from '../resources/errors.js';
import type { Operation } from './operation.js';

/** With these there is nothing to resolve, to decode or to refuse. */
const PLAIN_PATH = /^(?:\/[\w:-][\w:.-]*)+$/;
const PLAIN_HOST = /^[a-z0-9._-]+(?::[1-5]?\d{1,4})?$/;
/** A proxy in front may read these otherwise than a URL parser does. */
const AMBIGUOUS = /\\|\/(?:%2e(?:\.|%2e)?|\.%2e)(?=[/#]|$)/i;

export interface Route {
  operation: Operation;
  path: string;
  project: string | undefined;
  name: string;
}

export interface NoRoute {
  refusal: WeftError;
  /** The methods that the path does have. */
  allow?: string;
}

function decoded(text: string, decode: (text: string) => string): string {
  if (!text.includes('%')) return text;
  try {
    return decode(text);
  } catch {
    return text;
  }
}

/** Not by `URL.canParse`: once optimized, Node 20's passes some text that is not ASCII and makes `new URL` throw. */
function parsedUrl(text: string): URL | undefined {
  try {
    return new URL(text);
  } catch {
    return undefined;
  }
}

/** Without the query and a slash at the end. Undefined if the URL or the Host header is not valid. */
function pathOf({ url = '', headers: { host = '' } }: Pick<IncomingMessage, 'url' | 'headers'>): string | undefined {
  const query = url.indexOf('?');
  const target = query < 0 ? url : url.slice(0, query);
  if (PLAIN_PATH.test(target) && PLAIN_HOST.test(host)) return target;
  const isWhole = /^https?:\/\//.test(target);
  if (AMBIGUOUS.test(target) || !(isWhole || target.startsWith('/'))) return undefined;
  const parsed = parsedUrl(isWhole ? target : `https://${host}${target}`);
  if (!parsed || (!isWhole && parsed.hostname !== host.replace(/:\d+$/, '').toLowerCase())) return undefined;
  // An encoded percent sign is kept, so that a parameter is decoded only once.
  return decoded(parsed.pathname.replaceAll('%25', '%2525'), decodeURI).replace(/(?<=.)\/$/, '');
}

/** Finds a request's operation with Hono's router alone, so that no web Request or Response is built. */
export function createRouter(
  operations: readonly Operation[],
): (incoming: Pick<IncomingMessage, 'method' | 'url' | 'headers'>) => Route | NoRoute {
  const router = new SmartRouter<Operation | string[]>({ routers: [new RegExpRouter(), new TrieRouter()] });
  const methodsByPath = new Map<string, string[]>();
  for (const operation of operations) {
    const path = operation.path.replace(/\{(\w+)\}/g, ':$1');
    const method = operation.method.toUpperCase();
    router.add(method, path, operation);
    methodsByPath.set(path, [...(methodsByPath.get(path) ?? []), method]);
  }
  for (const [path, methods] of methodsByPath) router.add('ALL', path, methods);

  return (incoming) => {
    const { method = '' } = incoming;
    const path = pathOf(incoming);
    if (path === undefined) return { refusal: new WeftError('bad_request', 'the URL or the Host header is not valid') };
    const [matches, captures] = router.match(method === 'HEAD' ? 'GET' : method, path);
    const match = matches[0];
    if (!match)
      return { refusal: new WeftError('not_found', `there is no route ${quote(path)}; see /api/v1/openapi.json`) };
    const [operation, parameters] = match;
    if (Array.isArray(operation)) {
      const allow = operation.join(', ');
      return { allow, refusal: new WeftError('method_not_allowed', `${method} is not allowed here; use ${allow}`) };
    }
    const parameter = (name: string): string | undefined => {
      const found = parameters[name];
      const value = typeof found === 'number' ? captures?.[found] : found;
      return value && decoded(value, decodeURIComponent);
    };
    return { operation, path, project: parameter('project'), name: parameter('name') ?? '' };
  };
}
