// Serves the console's files. They are the same for everyone, and need no token.

import { readFile } from 'node:fs/promises';
import type { IncomingMessage, ServerResponse } from 'node:http';
import { promisify } from 'node:util';
import { gzip } from 'node:zlib';
import { CONSOLE_FOLDER, packageFile } from '../runtime/files.js';
import type { Log } from '../runtime/log.js';
import { sha256 } from '../runtime/secrets.js';

const FILES = new Map([
  ['/', { name: 'index.html', type: 'text/html; charset=utf-8' }],
  ['/console/main.js', { name: 'main.js', type: 'text/javascript; charset=utf-8' }],
  ['/console/main.css', { name: 'main.css', type: 'text/css; charset=utf-8' }],
  ['/console/icon.svg', { name: 'icon.svg', type: 'image/svg+xml' }],
  ['/console/licenses.txt', { name: 'licenses.txt', type: 'text/plain; charset=utf-8' }],
]);

const POLICY = [
  "default-src 'none'",
  "script-src 'self'",
  "style-src 'self'",
  "img-src 'self'",
  "base-uri 'none'",
  "form-action 'none'",
  "frame-ancestors 'none'",
  // No string can then become markup or script, whatever the page's code does.
  "require-trusted-types-for 'script'",
  "trusted-types 'none'",
].join('; ');

interface Loaded {
  plain: Buffer;
  packed: Buffer;
  etag: string;
}

async function load(name: string): Promise<Loaded> {
  const plain = await readFile(packageFile(`${CONSOLE_FOLDER}/${name}`));
  return { plain, packed: await promisify(gzip)(plain), etag: `W/"${sha256(plain.toString()).slice(0, 20)}"` };
}

/** `mayCall` gives the origins that the page may reach beside its own. The function gives false for any other route. */
export function serveConsole(
  mayCall: () => readonly string[],
  log: Log,
): (incoming: IncomingMessage, outgoing: ServerResponse) => boolean {
  const loaded = new Map<string, Promise<Loaded>>();

  async function send(name: string, type: string, incoming: IncomingMessage, outgoing: ServerResponse): Promise<void> {
    const loading = loaded.get(name) ?? load(name);
    loaded.set(name, loading);
    const { plain, packed, etag } = await loading;
    // A policy has no way to write an IPv6 address.
    const origins = mayCall().filter((origin) => /^https?:\/\/[\w.:-]+$/.test(origin));
    const headers = {
      'content-security-policy': `${POLICY}; connect-src 'self' ${origins.join(' ')}`,
      'x-content-type-options': 'nosniff',
      'referrer-policy': 'no-referrer',
      'cross-origin-opener-policy': 'same-origin',
      'cache-control': 'no-cache',
      vary: 'accept-encoding',
      etag,
    };
    if (incoming.headers['if-none-match'] === etag) return void outgoing.writeHead(304, headers).end();
    const body = /\bgzip\b(?!;q=0(?!\.\d*[1-9]))/.test(incoming.headers['accept-encoding'] ?? '') ? packed : plain;
    const encoding = body === packed && { 'content-encoding': 'gzip' };
    outgoing.writeHead(200, { ...headers, ...encoding, 'content-type': type, 'content-length': body.length }).end(body);
  }

  return (incoming, outgoing) => {
    const { url = '', method } = incoming;
    if (url.startsWith('/api/') || (method !== 'GET' && method !== 'HEAD')) return false;
    const file = FILES.get(url.split('?', 1)[0] ?? '');
    if (!file) return false;
    send(file.name, file.type, incoming, outgoing).catch((error) => {
      loaded.delete(file.name);
      log.error({ err: error }, "cannot read the console's files");
      outgoing.writeHead(500, { 'content-type': 'text/plain' }).end("The console's files cannot be read.\n");
    });
    return true;
  };
}
