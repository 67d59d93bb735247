// What crosses between a caller and a tenant's code, in each direction. Lists hold names and values in turn.

import { HOP_BY_HOP, valueIn } from '../rpc/header-lists.js';

const ONE_HOP = [...HOP_BY_HOP, 'proxy-.*', ':.*'].join('|');
const OURS = 'weft-.*|nvcf-.*';

/** `proxy` becomes HTTP_PROXY under CGI. */
const NOT_FOR_FUNCTIONS = new RegExp(
  `^(${ONE_HOP}|${OURS}|authorization|cookie|host|content-length|proxy|forwarded|x-forwarded-.*|x-real-ip|function-(version-)?id)$`,
);

/** Each of these would change how a browser treats the whole origin, which the console shares. */
const NOT_FOR_CALLERS = new RegExp(
  `^(${ONE_HOP}|${OURS}|set-cookie2?|set-login|clear-site-data|strict-transport-security|alt-svc|nel|report-to|reporting-endpoints|service-worker-allowed|accept-ch|critical-ch|origin-agent-cluster|refresh|www-authenticate|content-security-policy.*|x-content-type-options)$`,
);

/** A page from a function gets an origin of its own, and runs no script. */
export const SANDBOX = ['content-security-policy', "sandbox; default-src 'none'", 'x-content-type-options', 'nosniff'];

export function without(headers: readonly string[], unwanted: RegExp): string[] {
  const named = valueIn(headers, 'connection')?.toLowerCase().split(/ *, */);
  const kept: string[] = [];
  for (let at = 0; at < headers.length; at += 2) {
    const name = headers[at]?.toLowerCase() ?? '';
    // CGI and WSGI read nvcf_sub as nvcf-sub.
    if (!unwanted.test(name.replaceAll('_', '-')) && !named?.includes(name)) kept.push(name, headers[at + 1] ?? '');
  }
  return kept;
}

export function forFunction(headers: readonly string[]): string[] {
  return without(headers, NOT_FOR_FUNCTIONS);
}

export function forCaller(headers: readonly string[]): string[] {
  return without(headers, NOT_FOR_CALLERS);
}

export function asRecord(headers: readonly string[]): Record<string, string> {
  const record: Record<string, string> = Object.create(null);
  for (let at = 0; at < headers.length; at += 2) {
    const [name = '', value = ''] = [headers[at], headers[at + 1]];
    record[name] = name in record ? `${record[name]}, ${value}` : value;
  }
  return record;
}
