import { isDeepStrictEqual } from 'node:util';
import { Counter, type Registry } from 'prom-client';
import type { View } from '../raft-view/view.js';
import type { Log } from '../runtime/log.js';
import { assemble, type Running } from '../runtime/teardown.js';
import { threadsAreCheap } from '../runtime/threads.js';
import { OUTCOMES, startAuthority } from './authority.js';
import { startAuthorityThread } from './thread.js';
import type { Appliance } from './zone.js';
import { feedNames } from './zone-feed.js';

const HEALTH_EVERY_MS = 100;
/** After this long, the other appliances stop listing a silent agent too. */
const HUNG_AFTER_MS = 2000;

export interface DnsOptions {
  addresses: readonly string[];
  port: number;
  zone: string;
  gatewayPort: number;
  appliances(): Appliance[];
  view: View;
  log: Log;
  metrics: Registry;
}

function countQueries(metrics: Registry): Float64Array {
  const counts = new Float64Array(new SharedArrayBuffer(OUTCOMES.length * Float64Array.BYTES_PER_ELEMENT));
  const counter: Counter = new Counter({
    name: 'weft_dns_queries_total',
    help: 'DNS packets, by the code of the reply',
    labelNames: ['rcode'],
    registers: [metrics],
    collect: () => {
      counter.reset();
      for (const [index, rcode] of OUTCOMES.entries()) if (counts[index]) counter.inc({ rcode }, counts[index]);
    },
  });
  return counts;
}

export function startDnsServer(options: DnsOptions): Promise<Running> {
  const { addresses, port, zone, gatewayPort, view, log } = options;
  let appliances = options.appliances();
  const settings = { addresses, port, zone, gatewayPort, appliances, counts: countQueries(options.metrics) };
  const onError = (error: unknown): void => log.error({ err: error }, 'cannot answer a DNS packet');

  return assemble(async (teardown) => {
    const authority = teardown.add(
      threadsAreCheap()
        ? await startAuthorityThread(settings, HUNG_AFTER_MS * view.slowness, onError)
        : await startAuthority(settings, { onError }),
    );
    teardown.defer(feedNames(view, authority.change));
    const timer = setInterval(() => {
      const before = appliances;
      appliances = options.appliances();
      if (!isDeepStrictEqual(appliances, before)) authority.change({ kind: 'appliances', appliances });
    }, HEALTH_EVERY_MS * view.slowness);
    teardown.defer(() => clearInterval(timer));
    return {};
  });
}
