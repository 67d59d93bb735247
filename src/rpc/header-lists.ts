// Headers as gateways and hosts pass them on: names and values in turn.

import type { IncomingMessage, OutgoingMessage } from 'node:http';

export const HOP_BY_HOP = new Set([
  'connection',
  'expect',
  'http2-settings',
  'keep-alive',
  'proxy-connection',
  'te',
  'trailer',
  'transfer-encoding',
  'upgrade',
]);

/** The first value of a header. `name` is in lower case. */
export function valueIn(headers: readonly string[], name: string): string | undefined {
  for (let at = 0; at < headers.length; at += 2) if (headers[at]?.toLowerCase() === name) return headers[at + 1];
  return undefined;
}

/** For `writeHead`, which decodes a content-disposition as UTF-8 if it has seen the length before it. */
export function lengthLast(headers: readonly string[]): string[] {
  const at = headers.findIndex((each, index) => index % 2 === 0 && each === 'content-length');
  return at < 0 ? [...headers] : [...headers.slice(0, at), ...headers.slice(at + 2), ...headers.slice(at, at + 2)];
}

/** `flushHeaders` alone writes them as UTF-8, which changes each byte that is not ASCII. */
export function flushHead(message: OutgoingMessage): void {
  if (!message.writableEnded) message.write('', 'latin1');
  message.flushHeaders();
}

export function asList(headers: NodeJS.Dict<string | string[] | number>): string[] {
  return Object.entries(headers).flatMap(([name, values = []]) =>
    [values].flat().flatMap((value) => [name, `${value}`]),
  );
}

/** As HTTP/2 takes them. */
export function headerTable(headers: readonly string[]): Record<string, string[]> {
  const table = new Map<string, string[]>();
  for (let at = 0; at < headers.length; at += 2) {
    const name = headers[at] ?? '';
    table.set(name, [...(table.get(name) ?? []), headers[at + 1] ?? '']);
  }
  return Object.fromEntries(table);
}

/** Undefined for a chunked body. */
export function lengthOf({ headers }: IncomingMessage): number | undefined {
  return headers['transfer-encoding'] ? undefined : Number(headers['content-length'] ?? 0);
}
