// The commands that look into a host, through any gateway.

import type { CacheItem } from '../../resources/fleet.js';
import { roundSize } from '../../resources/quantity.js';
import { type Globals, openContext } from '../context.js';
import { print, printTable } from '../output.js';
import { tell } from '../terminal.js';
import { printBytes } from './tenant-output.js';

export async function logs(options: Globals & { follow?: boolean; tail?: number }, name: string): Promise<void> {
  await printBytes((await openContext(options)).client.hosts.logs(name, options));
}

function printItems({ output }: Globals, items: CacheItem[], ifNone: string): void {
  const rows = items.map(({ id, kind, name, project, bytes, usedAt, inUse }) => ({
    ID: id,
    KIND: kind,
    SIZE: roundSize(bytes),
    'LAST USED': inUse ? 'in use' : usedAt.replace(/\.\d+Z$/, 'Z'),
    PROJECT: project,
    NAME: name.replace(/(@sha256:.{12}).*/, '$1'),
  }));
  print(output, { items }, () => (rows.length > 0 ? printTable(rows) : tell(ifNone)));
}

export async function listCache(options: Globals, name: string): Promise<void> {
  printItems(options, await (await openContext(options)).client.hosts.cache(name), `${name} has no images or weights.`);
}

export async function evict(options: Globals & { unused?: boolean }, name: string, ids: string[]): Promise<void> {
  const items = await (await openContext(options)).client.hosts.evict(name, options.unused ? 'unused' : ids);
  if (items.length > 0) tell('Removed:');
  printItems(options, items, `${name} has nothing that is not in use.`);
}

export async function netTest(
  options: Globals & { seconds: number; maxMbps: number },
  from: string,
  to: string,
): Promise<void> {
  const result = await (await openContext(options)).client.hosts.netTest(from, to, options);
  const { minMs, medianMs, maxMs, mbps, bytes, capped } = result;
  const row = {
    FROM: from,
    TO: to,
    'ROUND TRIP': `${medianMs} ms (${minMs} to ${maxMs})`,
    'MBIT/S': mbps,
    SENT: roundSize(bytes),
  };
  print(options.output, { from, to, ...result }, () => printTable([row]));
  if (capped) tell(`It was held to --max-mbps ${options.maxMbps}, so the link may be faster.`);
}
