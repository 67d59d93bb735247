import { Resolver } from 'node:dns/promises';
import { serviceName } from '../resources/addressing.js';
import { messageOf } from '../resources/errors.js';

/** One way to reach one appliance. */
export interface Target {
  /** The name that its certificate must bear. */
  name: string;
  address: string;
  port: number;
}

export interface Weighted {
  priority: number;
  weight: number;
}

export interface SrvAnswer {
  records: (Weighted & { targets: Target[] })[];
  ttlSeconds: number;
}

const DNS_TIMEOUT_MS = 1000;

/** RFC 2782's order: by priority, and within one at random, in proportion to weight. */
export function orderByWeight<Item extends Weighted>(
  records: readonly Item[],
  random: () => number = Math.random,
): Item[] {
  // Sorting by an exponential draw is a weighted draw without replacement. Weight 0 keeps a very small chance.
  return records
    .map((record) => ({ record, draw: -Math.log(1 - random()) / (record.weight || 0.001) }))
    .sort((a, b) => a.record.priority - b.record.priority || a.draw - b.draw)
    .map(({ record }) => record);
}

async function ask(resolver: Resolver, zone: string): Promise<SrvAnswer> {
  const ttls: number[] = [];
  const failures: string[] = [];
  const records = await Promise.all(
    (await resolver.resolveSrv(serviceName(zone))).map(async ({ name, port, priority, weight }) => {
      const answers = await Promise.allSettled([
        resolver.resolve4(name, { ttl: true }),
        resolver.resolve6(name, { ttl: true }),
      ]);
      const found = answers.flatMap((answer) => (answer.status === 'fulfilled' ? answer.value : []));
      for (const answer of answers) if (answer.status === 'rejected') failures.push(messageOf(answer.reason));
      ttls.push(...found.map(({ ttl }) => ttl));
      return { priority, weight, targets: found.map(({ address }) => ({ name, address, port })) };
    }),
  );
  if (ttls.length === 0) throw new Error(`its targets have no address (${failures.join('; ')})`);
  // Node does not give an SRV record's TTL. Weft gives its address records the same one.
  return { records, ttlSeconds: Math.min(...ttls) };
}

/** Asks the system's resolver, or else all of `servers` at once, so that a dead one costs no time. */
export async function resolveAppliances(zone: string, servers: readonly string[] | undefined): Promise<SrvAnswer> {
  // New resolvers each time: one that lives on has a cache of its own, and misses changes to resolv.conf.
  const resolvers = (servers ?? [undefined]).map((server) => {
    const resolver = new Resolver({ timeout: DNS_TIMEOUT_MS, tries: 2 });
    if (server) resolver.setServers([server]);
    return resolver;
  });
  try {
    return await Promise.any(resolvers.map((resolver) => ask(resolver, zone)));
  } catch (error) {
    // Promise.any's own message hides the causes, which say whether to ask again.
    const causes = error instanceof AggregateError ? error.errors : [error];
    throw new Error([...new Set(causes.map(messageOf))].join('; '));
  } finally {
    for (const resolver of resolvers) resolver.cancel();
  }
}
