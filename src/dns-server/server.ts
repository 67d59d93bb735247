import { Counter, type Registry } from 'prom-client';
import type { View } from '../raft-view/view.js';
import type { Log } from '../runtime/log.js';
import { assemble, type Running } from '../runtime/teardown.js';
import { listenTcp, listenUdp, type Responder } from './listeners.js';
import { type Reply, respond } from './wire.js';
import type { Appliance, Zone } from './zone.js';

const MOST_CACHED = 10_000;
const MOST_CACHED_QUERY_BYTES = 300;
const HEALTH_EVERY_MS = 100;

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

export function startDnsServer(options: DnsOptions): Promise<Running> {
  const { view, port, log } = options;
  // Encoding is the slow part, so whole replies are kept, by all of the query but its id.
  const cache = new Map<string, Reply | undefined>();
  const readZone = (): Zone => ({
    name: options.zone,
    serial: Math.floor(Date.now() / 1000) % 2 ** 32,
    gatewayPort: options.gatewayPort,
    appliances: options.appliances(),
    state: view.synced ? view : undefined,
  });
  let zone = readZone();
  const reload = (): void => {
    zone = readZone();
    cache.clear();
  };

  const counts: Record<string, number> = {};
  const counter: Counter = new Counter({
    name: 'weft_dns_queries_total',
    help: 'DNS packets, by the code of the reply',
    labelNames: ['rcode'],
    registers: [options.metrics],
    collect: () => {
      counter.reset();
      for (const [rcode, count] of Object.entries(counts)) counter.inc({ rcode }, count);
    },
  });

  const responder: Responder = (packet, transport) => {
    const key = transport + packet.toString('latin1', 2);
    let reply = cache.get(key);
    try {
      if (!reply) {
        reply = respond(zone, packet, transport);
        if (cache.size >= MOST_CACHED) cache.clear();
        if (reply && packet.length <= MOST_CACHED_QUERY_BYTES) cache.set(key, reply);
      }
    } catch (error) {
      log.error({ err: error }, 'cannot answer a DNS packet');
    }
    const outcome = reply?.rcode ?? 'dropped';
    counts[outcome] = (counts[outcome] ?? 0) + 1;
    if (!reply) return undefined;
    const bytes = Buffer.from(reply.bytes);
    bytes.writeUInt16BE(packet.readUInt16BE(0));
    return bytes;
  };

  return assemble(async (teardown) => {
    teardown.defer(
      view.changed.listen((commit) => {
        if (!commit || commit.changes.some(({ table }) => table === 'microvms' || table === 'hosts')) reload();
      }),
    );
    teardown.defer(view.confirmed.listen(() => zone.state || reload()));
    const timer = setInterval(
      () => JSON.stringify(options.appliances()) === JSON.stringify(zone.appliances) || reload(),
      HEALTH_EVERY_MS,
    );
    teardown.defer(() => clearInterval(timer));
    for (const address of options.addresses) {
      teardown.add(await listenUdp({ address, port }, responder));
      teardown.add(await listenTcp({ address, port }, responder));
    }
    return {};
  });
}
