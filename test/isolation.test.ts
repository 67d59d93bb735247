// What can be shown of the guests' network and confinement without root. The rest is in test/lab.
import { createSocket } from 'node:dgram';
import { Resolver } from 'node:dns/promises';
import { once } from 'node:events';
import { Packet } from 'dns2';
import { describe, expect, it } from 'vitest';
import { chooseNetworkMode, dnsServersFor } from '../src/node-daemon/network.js';
import { nodeConfigSchema } from '../src/resources/config.js';
import { overlaps, rangeOf } from '../src/resources/ipv4.js';
import { packageFile } from '../src/runtime/files.js';
import { freeAddress } from '../src/vmm/address-lease.js';
import { findHierarchies, limitsFor, settingsFor } from '../src/vmm/cgroup-plan.js';
import { queriedName, startDnsRelay } from '../src/vmm/dns-relay.js';
import { egressOrder } from '../src/vmm/firewall.js';
import { launch } from './support/cli.js';
import { freshAddress, testScope } from './support/scope.js';

const node = (more) => nodeConfigSchema.parse({ name: 'host', address: '10.0.0.5', caFile: 'ca.pem', ...more });

describe("a node's network config", () => {
  it.each([
    [{ subnet: '10.0.0.1/24' }, 'bits set beyond'],
    [{ subnet: '10.0.0.0/8' }, '16 to 30 bits'],
    [{ subnet: '127.1.0.0/24' }, 'must not be loopback'],
    [{ allow: ['fd00::/8'] }, 'an IPv4 range'],
    [{ deny: ['10.0.0.0/8 accept'] }, 'an IPv4 range'],
    [{ bridge: 'a"; flush' }, 'up to 10'],
    [{ dnsServers: ['dns.example'] }, 'must be an address'],
  ])('refuses %j', (network, message) => {
    expect(() => node({ network })).toThrow(message);
  });

  it.each([
    ['auto', true, '10.0.0.5', 'bridge'],
    ['auto', false, '10.0.0.5', 'user'],
    ['auto', true, '127.0.0.1', 'user'],
    ['user', true, '10.0.0.5', 'user'],
  ])('%s, root %s, on %s is %s', (mode, root, address, chosen) => {
    expect(chooseNetworkMode(node({ address, network: { mode } }), root)).toBe(chosen);
  });

  it('refuses a restriction that its mode would ignore', () => {
    expect(() => chooseNetworkMode(node({ network: { egress: true, deny: ['10.0.0.0/8'] } }), false)).toThrow(
      'network.deny needs a bridge',
    );
    expect(() => chooseNetworkMode(node({ network: { egress: false } }), true)).toThrow('deny 0.0.0.0/0 instead');
    expect(() => node({ network: { allow: ['169.254.7.0/24'] } })).toThrow('always closed');
  });

  it('says why it cannot have the bridge that it asks for', () => {
    expect(() => chooseNetworkMode(node({ network: { mode: 'bridge' } }), false)).toThrow('is not root');
  });

  it.each([
    [{}, '198.51.100.1', true],
    [{}, '172.20.0.1', false],
    [{}, '100.100.0.1', false],
    [{ allow: ['0.0.0.0/0'] }, '172.20.0.1', true],
    [{ allow: ['169.0.0.0/8'] }, '169.254.7.7', false],
    [{ allow: ['10.0.0.0/8'], deny: ['10.1.0.0/16'] }, '10.1.0.1', false],
    [{ allow: ['10.1.0.0/16'], deny: ['0.0.0.0/0'] }, '10.1.0.1', true],
    [{ allow: ['10.1.0.0/16'], deny: ['0.0.0.0/0'] }, '198.51.100.1', false],
    [{ allow: ['10.1.0.0/16'], deny: ['10.1.0.0/16'] }, '10.1.0.1', false],
  ])('with %j, %s is open: %s', (network, address, open) => {
    const order = egressOrder(node({ network }).network);
    expect(order.find(([range]) => overlaps(rangeOf(range), rangeOf(address)))[1]).toBe(open);
  });

  it("hands out every address but the network's, the host's and the broadcast", () => {
    const taken = new Set();
    for (let n = 0; n < 5; n++) taken.add(freeAddress('10.1.0.8/29', taken, 0.99));
    expect([...taken].sort()).toEqual([10, 11, 12, 13, 14].map((last) => `10.1.0.${last}`));
    expect(freeAddress('10.1.0.8/29', taken, 0)).toBeUndefined();
  });
});

describe("the guests' DNS", () => {
  const query = (name, { type = Packet.TYPE.A, opcode = 0 } = {}) => {
    const packet = new Packet();
    packet.header.opcode = opcode;
    packet.questions.push({ name, type, class: Packet.CLASS.IN });
    return packet.toBuffer();
  };

  it.each([
    ['example.com', {}, '127.0.0.53:53'],
    ['example.com', { network: { dnsServers: ['[fd00::1]:5353'] } }, 'fd00::1:5353'],
    ['notweft.internal', { dnsServers: ['10.0.0.9:7053'] }, '127.0.0.53:53'],
    ['api.weft.internal', { dnsServers: ['10.0.0.9:7053'] }, '10.0.0.9:7053'],
    ['api.weft.internal', { network: { dnsServers: ['198.51.100.1'] } }, '127.0.0.53:53'],
    ['weft.internal', { servers: ['https://10.0.0.7:7443'] }, '10.0.0.7:53'],
  ])('asks about %s, with %j, at %s', (name, config, server) => {
    const servers = dnsServersFor(name, node(config), { resolvers: ['127.0.0.53'], appliances: ['10.0.0.7'] });
    expect(servers.map(({ address, port }) => `${address}:${port}`)).toEqual([server]);
  });

  it('relays plain queries only', () => {
    expect(queriedName(query('Example.COM'))).toBe('example.com');
    const others = [query('a', { opcode: 5 }), query('a', { type: 252 }), query('a').subarray(0, 14), Buffer.alloc(3)];
    expect(others.map(queriedName)).toEqual(others.map(() => undefined));
  });

  it('goes on to the next server, and bounds what one guest has open', async () => {
    const scope = testScope();
    const [relay, dead, live, silent] = Array.from({ length: 4 }, () => ({ address: freshAddress(), port: 7053 }));
    const upstream = launch(scope, [
      process.execPath,
      packageFile('test/support/listeners.js'),
      `dns=${live.address}:7053`,
    ]);
    const bound = async ({ address, port }) => {
      const socket = createSocket('udp4');
      await once(socket.bind(port, address), 'listening');
      scope.defer(() => socket.close());
      return socket;
    };
    let heard = 0;
    (await bound(silent)).on('message', () => heard++);
    await expect.poll(() => upstream.stdout).toBe('ready\n');
    scope.add(
      await startDnsRelay(
        relay,
        (name) => ({ 'slow.test': [silent], 'lost.test': [dead] })[name] ?? [dead, live],
        () => 'acme',
      ),
    );

    const greedy = await bound({ address: freshAddress(), port: 0 });
    for (let n = 0; n < 100; n++)
      await new Promise((sent) => greedy.send(query('slow.test'), relay.port, relay.address, sent));
    const resolver = new Resolver();
    resolver.setServers([`${relay.address}:7053`]);
    expect(await resolver.resolve4('example.test')).toEqual(['203.0.113.10']);
    expect(heard).toBe(64);
    await expect(resolver.resolve4('lost.test')).rejects.toMatchObject({ code: 'ESERVFAIL' });
  });
});

describe('cgroups', () => {
  const mount = (path, type, options, root = '/') =>
    `30 20 0:26 ${root} ${path} rw shared:4 - ${type} cgroup rw,${options}`;
  const v1 = [
    mount('/cg/memory', 'cgroup', 'memory'),
    mount('/cg/cpu,cpuacct', 'cgroup', 'cpu,cpuacct'),
    mount('/cg/systemd', 'cgroup', 'xattr,name=systemd'),
  ].join('\n');
  const inV1 = (path) => `5:memory:${path}\n4:cpu,cpuacct:/\n3:pids:/\n1:name=systemd:${path}\n`;
  const v2 = mount('/cg', 'cgroup2', 'nsdelegate');

  it.each([
    ['v2, outside the service', v2, '0::/system.slice/weft.service\n', undefined, ['/cg/weft memory cpu pids']],
    ['v2, where the config says', v2, '0::/\n', '/machine.slice/weft', ['/cg/machine.slice/weft memory cpu pids']],
    ["v1, within the daemon's limits", v1, inV1('/job'), undefined, ['/cg/memory/job memory', '/cg/cpu,cpuacct cpu']],
    [
      "v1, out of systemd's sight",
      v1,
      inV1('/weft.service'),
      undefined,
      ['/cg/memory/weft.service memory', '/cg/cpu,cpuacct cpu', '/cg/systemd/weft'],
    ],
    [
      "a container's part of v1",
      mount('/cg', 'cgroup', 'pids', '/docker/1'),
      '3:pids:/docker/1\n',
      undefined,
      ['/cg pids'],
    ],
    ['nowhere, with none mounted', '', '0::/\n', undefined, []],
  ])('are made in %s', (_, mountinfo, membership, configured, expected) => {
    const found = findHierarchies(mountinfo, membership, configured);
    expect(found.map(({ parent, controllers }) => [parent, ...controllers].join(' '))).toEqual(expected);
  });

  it("leave room for QEMU beside the guest's RAM and CPUs", () => {
    const [hierarchy] = findHierarchies(v2, '0::/\n', undefined);
    const settings = settingsFor(hierarchy, limitsFor({ vcpu: 2, ramBytes: 2 ** 30 }, 2 ** 28));
    expect(settings.map(({ file, value }) => `${file}=${value}`)).toEqual([
      `memory.max=${(1024 + 8 + 256 + 8) * 2 ** 20}`,
      'memory.swap.max=0',
      'cpu.max=250000 100000',
      'pids.max=258',
    ]);
  });
});
