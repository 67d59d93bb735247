import { createServer } from 'node:https';
import { inspect } from 'node:util';
import { describe, expect, it } from 'vitest';
import * as library from '../src/client/index.js';
import { WeftClient } from '../src/client/index.js';
import { orderByWeight } from '../src/client/srv.js';
import { listenUdp } from '../src/dns-server/listeners.js';
import { respond } from '../src/dns-server/wire.js';
import { createAuthority, createKey, issueCertificate } from '../src/runtime/certificates.js';
import { listen } from '../src/runtime/listen.js';
import { seededRandom } from './support/random.js';
import { freshAddress, testScope } from './support/scope.js';

const ok = (headers?) => (_, response) => response.writeHead(200, headers).end('{"items":[]}');
const busy = (_, response) =>
  response.writeHead(503).end('{"title":"","status":503,"code":"no_quorum","detail":"no leader"}');
const silent = () => {};

/** Gateways that do as the test says. One whose handler is undefined refuses connections. */
async function gateways(...handlers) {
  const scope = testScope();
  const authority = await createAuthority('test');
  const seen = [];
  const addresses = handlers.map(freshAddress);
  for (const [n, address] of addresses.entries()) {
    if (!handlers[n]) continue;
    const key = createKey();
    const cert = await issueCertificate(authority, {
      name: 'gateway',
      altNames: [address, `weft-${n}.weft.internal`],
      publicKey: key,
    });
    const server = createServer({ key, cert }, (request, response) => {
      seen.push({ n, ...request.headers });
      handlers[n](request, response);
    });
    scope.add(await listen(server, 'a gateway', { address, port: 7443 }));
  }
  const connect = (options?) => {
    const client = new WeftClient({
      servers: addresses.map((address) => `https://${address}:7443`),
      ca: authority.cert,
      ...options,
    });
    scope.defer(() => client.close());
    return client;
  };
  return { scope, handlers, addresses, seen, connect, order: () => seen.splice(0).map(({ n }) => n) };
}

describe('the client', () => {
  it('orders targets by priority, and within one in proportion to weight', () => {
    const random = seededRandom(1);
    const records = [
      { priority: 1, weight: 100 },
      { priority: 0, weight: 75 },
      { priority: 0, weight: 25 },
      { priority: 0, weight: 0 },
    ];
    const orders = Array.from({ length: 4000 }, () => orderByWeight(records, random));
    expect(orders.every((order) => order[3].priority === 1)).toBe(true);
    expect(orders.filter(([first]) => first.weight === 75).length / 4000).toBeCloseTo(0.75, 1);
    expect(orders.filter(([first]) => first.weight === 0).length).toBeLessThan(5);
  });

  it('moves on after a refusal, silence and a 503, under one idempotency key, and remembers who failed', async () => {
    const { connect, seen, order } = await gateways(undefined, silent, busy, ok());
    const client = connect();
    await client.projects.put('x', { spec: {} });
    const keys = new Set(seen.map((request) => request['idempotency-key']));
    expect([...keys]).toEqual([expect.any(String)]);
    expect(order()).toEqual([1, 2, 3]);
    await client.projects.put('x', { spec: {} });
    expect(keys.has(seen[0]['idempotency-key'])).toBe(false);
    expect(order()).toEqual([3]);
  });

  it('gives up at its deadline, with every cause', async () => {
    const client = (await gateways(undefined, busy)).connect({ timeoutMs: 1500 });
    await expect(client.projects.list()).rejects.toMatchObject({
      code: 'unavailable',
      message: expect.stringMatching(/ECONNREFUSED.*no leader/),
    });
  });

  it('remembers that a write may have been applied, whatever later attempts say', async () => {
    const { connect, handlers, seen } = await gateways((_, response) => {
      handlers[0] = busy;
      response.destroy();
    });
    const error = await connect({ timeoutMs: 1500 })
      .projects.put('x', { spec: {} })
      .catch((failure) => failure);
    expect(error).toMatchObject({
      code: 'maybe_applied',
      message: expect.stringContaining(seen[0]['idempotency-key']),
    });
  });

  it('does not hand over a lock whose time was used up in getting it', async () => {
    const slow = (_, response) => setTimeout(() => response.end('{"lease":"x","fencingToken":"1","ttl":"1s"}'), 450);
    await expect((await gateways(slow)).connect().locks('p').hold('x')).rejects.toMatchObject({ code: 'lease_lost' });
  });

  it('sends its highest revision, and takes a stale answer only when there is no other', async () => {
    const { connect, seen, handlers } = await gateways(
      ok({ 'weft-stale': '9', 'weft-revision': '5' }),
      ok({ 'weft-revision': '7' }),
    );
    const warnings = [];
    const client = connect({ onStale: (seconds) => warnings.push(seconds) });
    await client.projects.list();
    expect(warnings).toEqual([]);
    handlers[1] = busy;
    await client.projects.list();
    await client.projects.list();
    expect(warnings).toEqual([9, 9]);
    expect(seen.at(-1)['weft-min-revision']).toBe('7');
  });

  it('resumes a watch on another gateway from the last whole event or keepalive', async () => {
    const event = (id) => `event: put\nid: ${id}\ndata: {"name":"n${id}"}\n\n`;
    const { connect, seen, scope } = await gateways(
      (_, response) => response.write(`${event('11.0')}event: put\nid: 11\ndata: {"na`, () => response.destroy()),
      (_, response) => response.write(`${event(11)}: keepalive 15\nid: 15\n\n`),
      (_, response) => response.write(event(16)),
    );
    const ids = [];
    for await (const { id } of connect().projects.watch({ after: '10', signal: scope.signal }))
      if (ids.push(id) === 3) break;
    expect(ids).toEqual(['11.0', '11', '16']);
    expect(seen.map((request) => request['last-event-id'])).toEqual(['10', '11.0', '15']);
  });

  it('finds gateways by SRV, asks again when the TTL is over, and keeps its last answer while DNS is down', async () => {
    const { connect, addresses, scope, order } = await gateways(ok(), ok());
    const dns = { healthy: 0, queries: 0, address: freshAddress() };
    const responder = (packet) => {
      dns.queries++;
      const appliances = addresses.map((address, n) => ({
        dc: String(n),
        addresses: [address],
        healthy: n === dns.healthy,
      }));
      return dns.down
        ? undefined
        : respond({ name: 'weft.internal', gatewayPort: 7443, appliances }, packet, 'udp').bytes;
    };
    scope.add(await listenUdp({ address: dns.address, port: 7053 }, responder));
    const client = connect({ servers: undefined, dnsServers: [`${freshAddress()}:7053`, `${dns.address}:7053`] });
    const answeredBy = () => client.projects.list().then(order);
    const askedAt = performance.now();
    expect(await answeredBy()).toEqual([0]);
    dns.healthy = 1;
    await expect.poll(answeredBy).toEqual([1]);
    expect(performance.now() - askedAt).toBeGreaterThanOrEqual(5000);
    Object.assign(dns, { down: true, queries: 0 });
    while (dns.queries < 2) expect(await answeredBy()).toEqual([1]);
  });

  it('says why DNS gave no answer, and asks again after a SERVFAIL', async () => {
    const { connect, addresses, scope } = await gateways(ok());
    const dns = { address: freshAddress(), failing: true };
    const zone = { name: 'weft.internal', gatewayPort: 7443, appliances: [{ dc: '0', addresses, healthy: true }] };
    const responder = (packet) => {
      if (!dns.failing) return respond(zone, packet, 'udp').bytes;
      const servfail = Buffer.from(packet);
      servfail.writeUInt16BE(0x8182, 2);
      return servfail;
    };
    const through = (options?) => connect({ servers: undefined, dnsServers: [`${dns.address}:7053`], ...options });
    await expect(through().projects.list()).rejects.toThrow('ECONNREFUSED');

    scope.add(await listenUdp({ address: dns.address, port: 7053 }, responder));
    await expect(through({ timeoutMs: 1 }).projects.list()).rejects.toThrow('ESERVFAIL');
    let rounds = 0;
    const token = () => {
      dns.failing = ++rounds < 2;
      return 'any';
    };
    expect(await through({ token }).projects.list()).toMatchObject({ items: [] });
  });

  it('does not show its token when it is logged', () => {
    const client = new WeftClient({ token: 'top-secret' });
    expect(JSON.stringify(client) + inspect(client, { depth: null })).not.toContain('top-secret');
  });

  it("is the package's only value, beside its error", () => {
    expect(Object.keys(library).sort()).toEqual(['WeftClient', 'WeftError']);
  });
});
