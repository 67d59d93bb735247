import { spawnSync } from 'node:child_process';
import { randomInt } from 'node:crypto';
import { createSocket } from 'node:dgram';
import { Resolver } from 'node:dns/promises';
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { connect } from 'node:net';
import { join } from 'node:path';
import { Packet } from 'dns2';
import fc from 'fast-check';
import { Registry } from 'prom-client';
import { beforeAll, describe, expect, it, vi } from 'vitest';
import { MicroVmNames } from '../src/dns-server/microvm-names.js';
import { QueryKeys } from '../src/dns-server/plain-query.js';
import { ReplyCache } from '../src/dns-server/reply-cache.js';
import { startDnsServer } from '../src/dns-server/server.js';
import { respond } from '../src/dns-server/wire.js';
import { Rows } from '../src/raft-view/state.js';
import { View } from '../src/raft-view/view.js';
import { runProgram } from '../src/runtime/processes.js';
import { startAppliance } from './support/appliance.js';
import { launch } from './support/cli.js';
import { programs } from './support/programs.js';
import { freshAddress, quietLog, suiteScope, tempDir, testScope } from './support/scope.js';
import { addHost } from './support/scripted-host.js';

const SERVICE = '_weft._tcp.weft.internal';
const SOA = 'weft.internal. 5 IN SOA weft-a.weft.internal. hostmaster.weft.internal. SERIAL 3600 600 86400 5';

function query(name, type, { id = 1, edns, header } = {}) {
  const packet = new Packet();
  Object.assign(packet.header, { id, ...header });
  packet.questions.push({ name, type: Packet.TYPE[type], class: 1 });
  if (edns) packet.additionals.push(Packet.Resource.EDNS([], edns));
  return packet.toBuffer();
}

const zoneOf = (count, healthy = () => true) => ({
  name: 'weft.internal',
  serial: 1,
  gatewayPort: 7443,
  appliances: Array.from({ length: count }, (_, n) => ({
    dc: `d${n}`,
    addresses: [`192.0.2.${n}`, `::ffff:192.0.2.${n}`],
    healthy: healthy(n),
  })),
});

describe('a running appliance', () => {
  const scope = suiteScope();
  // ::1 is the only IPv6 loopback address, so this appliance has ports of its own instead.
  const port = randomInt(10_000, 19_000);
  let appliance;
  let tools;
  let published;

  beforeAll(async () => {
    tools = await programs();
    appliance = await startAppliance(scope, { otherAddress: '::1', ports: { dns: port, gateway: port + 1 } });
    await addHost(scope, appliance, 'host-a', { address: '127.0.9.40' });
    const microvms = appliance.client.microvms('acme');
    await microvms.put('web', { spec: { image: 'busybox', flavor: 'tiny', ports: [80] } });
    for await (const { status } of microvms.follow('web')) if (status.phase === 'Running') break;
    published = (await microvms.get('web')).status.endpoints[80].split(':')[1];
  });

  async function ask(program, question, server = appliance.address, serverPort = port) {
    const text = await runProgram([tools[program], `@${server}`, '-p', String(serverPort), ...question.split(' ')]);
    const section = (title) =>
      (new RegExp(`;; ${title} SECTION:\\n([^]*?)\\n(\\n|$)`).exec(text)?.[1].split('\n') ?? []).map((line) =>
        line
          .replace(/\s+/g, ' ')
          .replace(/ \d+ 3600/, ' SERIAL 3600')
          .replace(appliance.address, 'ADDRESS')
          .replace(` ${port + 1} `, ' GATEWAY ')
          .replace(` ${published} `, ' PUBLISHED '),
      );
    const flags = /flags: ([a-z ]*);/i.exec(text)?.[1].split(' ');
    return {
      text,
      flags,
      status: /status: (\w+)/.exec(text)?.[1],
      answer: section('ANSWER'),
      authority: section('AUTHORITY'),
      additional: section('ADDITIONAL'),
    };
  }

  const glue = ['weft-a.weft.internal. 5 IN A ADDRESS', 'weft-a.weft.internal. 5 IN AAAA ::1'];
  const empty = { status: 'NOERROR', authority: [SOA] };
  const absent = { status: 'NXDOMAIN', authority: [SOA] };
  const cases = [
    [`${SERVICE} SRV`, { answer: [`${SERVICE}. 5 IN SRV 0 33 GATEWAY weft-a.weft.internal.`], additional: glue }],
    ['weft-a.weft.internal A', { answer: [glue[0]] }],
    ['weft-a.weft.internal AAAA', { answer: [glue[1]] }],
    ['weft-a.weft.internal ANY', { answer: [glue[0]] }],
    ['api.weft.internal A', { answer: ['api.weft.internal. 5 IN A ADDRESS'] }],
    ['weft.internal SOA', { answer: [SOA] }],
    ['weft.internal NS', { answer: ['weft.internal. 5 IN NS weft-a.weft.internal.'], additional: glue }],
    ['web.acme.vm.weft.internal A', { answer: ['web.acme.vm.weft.internal. 5 IN A 127.0.9.40'] }],
    [
      '_80._tcp.web.acme.vm.weft.internal SRV',
      {
        answer: ['_80._tcp.web.acme.vm.weft.internal. 5 IN SRV 0 1 PUBLISHED web.acme.vm.weft.internal.'],
        additional: ['web.acme.vm.weft.internal. 5 IN A 127.0.9.40'],
      },
    ],
    ...['', '_tcp.', 'vm.', 'acme.vm.', '_tcp.web.acme.vm.', '_weft._tcp.'].map((name) => [
      `${name}weft.internal A`,
      empty,
    ]),
    ['web.acme.vm.weft.internal AAAA', empty],
    ['weft-a.weft.internal TXT', empty],
    ...[
      'nope',
      'weft-b',
      'x.api',
      '_udp',
      'other.vm',
      'db.acme.vm',
      '_81._tcp.web.acme.vm',
      'x._80._tcp.web.acme.vm',
      '_weft\\._tcp',
    ].map((name) => [`${name}.weft.internal SRV`, absent]),
    ...[
      'example.com A',
      'internal NS',
      'xweft.internal SOA',
      'weft\\.internal SOA',
      '-c CH -t TXT -q weft.internal',
    ].map((question) => [question, { status: 'REFUSED' }]),
  ];

  describe.each([
    ['dig', '+notcp', undefined],
    ['dig', '+tcp', '::1'],
    ['kdig', '+notcp', '::1'],
    ['kdig', '+tcp', undefined],
  ])('asked by %s %s on %s', (program, transport, server) => {
    it.each(cases)('answers %s', async (question, expected) => {
      const reply = await ask(program, `${transport} ${question}`, server);
      expect(reply).toMatchObject({ status: 'NOERROR', answer: [], authority: [], additional: [], ...expected });
      expect(reply.flags).toEqual(expected.status === 'REFUSED' ? ['qr', 'rd'] : ['qr', 'aa', 'rd']);
      expect(reply.text).not.toMatch(/malformed|extra bytes/i);
    });
  });

  it('echoes the case of a question, and matches regardless', async () => {
    const { text, answer } = await ask('dig', '_WeFt._TCP.wEfT.Internal SRV');
    expect(text).toContain(';_WeFt._TCP.wEfT.Internal.');
    expect(answer).toHaveLength(1);
  });

  it('speaks EDNS only when spoken to, and only version 0', async () => {
    expect((await ask('dig', `${SERVICE} SRV +dnssec +ednsopt=100 +ednsflags=0x40`)).text).toContain(
      'EDNS: version: 0, flags: do; udp: 1232',
    );
    expect((await ask('dig', `${SERVICE} SRV +noedns`)).text).not.toContain('EDNS');
    expect(await ask('dig', `${SERVICE} SRV +edns=1 +noednsnegotiation`)).toMatchObject({
      status: 'BADVERS',
      answer: [],
    });
  });

  it('refuses transfers and updates', async () => {
    for (const type of ['AXFR', 'IXFR=1'])
      expect((await ask('dig', `weft.internal ${type} +comments`)).status).toBe('REFUSED');
    expect((await ask('dig', 'weft.internal SOA +opcode=update')).status).toBe('NOTIMP');
  });

  it("serves Node's resolver", async () => {
    const resolver = new Resolver();
    resolver.setServers([`${appliance.address}:${port}`]);
    expect(await resolver.resolveSrv(SERVICE)).toMatchObject([
      { name: 'weft-a.weft.internal', port: port + 1, priority: 0, weight: 33 },
    ]);
    await expect(resolver.resolve4('nope.weft.internal')).rejects.toMatchObject({ code: 'ENOTFOUND' });
  });

  it('works as a stub zone of Unbound, with strict name minimisation and mixed case', async () => {
    const own = testScope();
    const dir = tempDir(own);
    const settings = `server:
      interface: ${appliance.address}@${port + 2}
      access-control: 127.0.0.0/8 allow
      do-daemonize: no
      username: ""
      chroot: ""
      pidfile: ""
      directory: "${dir}"
      use-syslog: no
      do-ip6: no
      do-not-query-localhost: no
      module-config: "iterator"
      qname-minimisation-strict: yes
      harden-below-nxdomain: yes
      use-caps-for-id: yes
      local-zone: "." refuse
      local-zone: "weft.internal." transparent
    stub-zone:
      name: "weft.internal"
      stub-addr: ${appliance.address}@${port}
    `;
    writeFileSync(join(dir, 'unbound.conf'), settings);
    const unbound = launch(own, [tools.unbound, '-c', join(dir, 'unbound.conf')]);
    await expect.poll(() => unbound.stderr).toContain('start of service');
    const through = (question) => ask('dig', question, appliance.address, port + 2);
    expect((await through(`${SERVICE} SRV`)).answer.join()).toContain('0 33 GATEWAY weft-a.weft.internal.');
    expect((await through('_80._tcp.web.acme.vm.weft.internal SRV')).answer.join()).toContain('0 1 PUBLISHED');
    expect((await through('nope.weft.internal A')).status).toBe('NXDOMAIN');
  });

  it('answers pipelined TCP queries, however they are cut', async () => {
    const frames = Array.from({ length: 50 }, (_, id) => query(SERVICE, 'SRV', { id })).flatMap((bytes) => [
      Buffer.from([0, bytes.length]),
      bytes,
    ]);
    const stream = Buffer.concat([Buffer.from([0, 0, 0, 3, 1, 2, 3]), ...frames]);
    const socket = connect({ host: appliance.address, port, noDelay: true });
    for (let at = 0; at < stream.length; at += 97)
      await new Promise((done) => socket.write(stream.subarray(at, at + 97), done));
    let rest = Buffer.concat(await socket.end().toArray());
    const ids = [];
    for (; rest.length > 0; rest = rest.subarray(2 + rest.readUInt16BE())) ids.push(rest.readUInt16BE(2));
    expect(ids).toEqual(Array.from({ length: 50 }, (_, id) => id));
  });

  it('never answers a response, and lives through noise', async () => {
    const socket = createSocket('udp4');
    testScope().defer(() => socket.close());
    const send = (bytes) => new Promise((done) => socket.send(bytes, port, appliance.address, done));
    const first = once(socket, 'message');
    await send(query(SERVICE, 'SRV', { id: 1, header: { qr: 1 } }));
    await send(query(SERVICE, 'SRV', { id: 2 }));
    expect((await first)[0].readUInt16BE()).toBe(2);
    for (const noise of fc.sample(fc.uint8Array({ maxLength: 600, size: 'max' }), { seed: 3, numRuns: 100 }))
      await send(noise);
    expect((await ask('dig', `${SERVICE} SRV`)).answer).toHaveLength(1);
  });

  it("drops a microVM's records when it stops", async () => {
    await appliance.client.microvms('acme').stop('web');
    for (const name of ['web.acme.vm', 'acme.vm'])
      expect((await ask('dig', `${name}.weft.internal A`)).status).toBe('NXDOMAIN');
  });
});

describe('the wire', () => {
  const reply = (zone, packet, transport = 'udp') => Packet.parse(respond(zone, packet, transport).bytes);
  const shape = ({ header, answers, additionals }) => [
    header.tc,
    answers.length,
    additionals.filter(({ type }) => type !== 41).length,
  ];

  it('drops glue first, then sets TC, and sends all of it over TCP', () => {
    expect(shape(reply(zoneOf(3), query(SERVICE, 'SRV')))).toEqual([0, 3, 6]);
    expect(shape(reply(zoneOf(8), query(SERVICE, 'SRV')))).toEqual([0, 8, 0]);
    expect(shape(reply(zoneOf(8), query(SERVICE, 'SRV', { edns: {} })))).toEqual([0, 8, 16]);
    expect(shape(reply(zoneOf(20), query(SERVICE, 'SRV')))).toEqual([1, 0, 0]);
    expect(shape(reply(zoneOf(40), query(SERVICE, 'SRV', { edns: { udpPayloadSize: 65_000 } })))).toEqual([1, 0, 0]);
    expect(shape(reply(zoneOf(40), query(SERVICE, 'SRV'), 'tcp'))).toEqual([0, 40, 80]);
  });

  it('does not compress SRV targets, nor corrupt a mapped address', () => {
    const { bytes } = respond(zoneOf(1), query(SERVICE, 'SRV'), 'udp');
    expect(
      bytes.includes(Buffer.concat([Buffer.from([0x1d, 0x13]), Packet.Name.encode('weft-d0.weft.internal')])),
    ).toBe(true);
    expect(bytes.subarray(-16).toString('hex')).toBe('00000000000000000000ffffc0000200');
  });

  it('lists the healthy appliances, or all when it knows of none', () => {
    const targets = (healthy) =>
      reply(zoneOf(3, healthy), query(SERVICE, 'SRV')).answers.map(({ target }) => target.slice(5, 7));
    expect(targets((n) => n !== 1)).toEqual(['d0', 'd2']);
    expect(targets(() => false)).toEqual(['d0', 'd1', 'd2']);
  });

  it('does not deny a microVM before it has read the state', () => {
    expect(respond(zoneOf(1), query('web.acme.vm.weft.internal', 'A'), 'udp').rcode).toBe('SERVFAIL');
  });

  it('gives any packet either no reply, or a well-formed one that fits', () => {
    const valid = fc.constantFrom(
      query(SERVICE, 'SRV'),
      query('api.weft.internal', 'AAAA', { edns: { doFlag: true } }),
    );
    const damaged = fc
      .tuple(valid, fc.array(fc.tuple(fc.nat(50), fc.nat(255)), { maxLength: 4 }), fc.nat(120))
      .map(([packet, edits, length]) => {
        const copy = Buffer.from(packet);
        for (const [at, byte] of edits) copy[at % copy.length] = byte;
        return copy.subarray(0, length);
      });
    const noise = fc.uint8Array({ maxLength: 300, size: 'max' }).map((bytes) => Buffer.from(bytes));
    const property = fc.property(fc.oneof(damaged, damaged, noise), (packet) => {
      const bytes = respond(zoneOf(3), packet, 'udp')?.bytes;
      expect(bytes === undefined).toBe(packet.length < 12 || packet[2] >= 0x80);
      if (!bytes) return;
      const parsed = Packet.parse(bytes);
      expect(parsed.errors).toEqual([]);
      expect(parsed.header).toMatchObject({ id: packet.readUInt16BE(), qr: 1, ra: 0 });
      expect(bytes.length).toBeLessThanOrEqual(1232);
    });
    fc.assert(property, { seed: 2, numRuns: 10_000 });
  });
});

describe('the cache of replies', () => {
  const place = (host, port = 40_000) => ({ host, ports: [{ guest: 80, host: port }] });
  const withMicroVms = (zone) => {
    const microVms = new MicroVmNames();
    microVms.apply({
      hosts: [
        ['h1', '192.0.2.101'],
        ['h2', '2001:db8::2'],
      ],
      microVms: [
        ['acme/web', place('h1')],
        ['acme/database', place('h1', 40_001)],
        ['beta/web', place('h2')],
      ],
    });
    return { ...zone, microVms };
  };
  const u16 = (number) => [number >> 8, number & 0xff];
  const name = fc.constantFrom(
    ...['', '_weft._tcp.', '_tcp.', 'api.', 'weft-d0.', 'weft-d1.', 'nope.', 'é.', `${'x'.repeat(60)}.`.repeat(2)],
    ...['vm.', 'acme.vm.', 'web.acme.vm.', 'database.acme.vm.', 'web.beta.vm.'],
    ...['_80._tcp.web.acme.vm.', '_80._tcp.database.acme.vm.', '_80._tcp.web.beta.vm.'],
  );
  // A cookie, padding, and a client's subnet and an extended error, each sound and not.
  const option = fc.constantFrom(
    [0, 10, 0, 8, 1, 2, 3, 4, 5, 6, 7, 8],
    [0, 12, 0, 0],
    [0, 8, 0, 7, 0, 1, 24, 0, 192, 0, 2],
    [0, 8, 0, 1, 9],
    [0, 15, 0, 1, 9],
  );
  const edns = fc
    .tuple(fc.constantFrom(0, 600, 1232, 4096), fc.constantFrom(0, 0x8000, 0x40), fc.array(option, { maxLength: 2 }))
    .map(([size, flags, options]) => [
      0,
      0,
      41,
      ...u16(size),
      0,
      0,
      ...u16(flags),
      ...u16(options.flat().length),
      ...options.flat(),
    ]);
  const queriesFor = (zoneName) =>
    fc
      .record({
        id: fc.nat(0xffff),
        flags: fc.constantFrom(0, 0x100, 0x110),
        name,
        upper: fc.nat(),
        // 65 and 97 would be the same type if they were taken for letters.
        type: fc.constantFrom(1, 1, 33, 33, 28, 2, 6, 255, 252, 65, 97),
        edns: fc.option(edns, { freq: 2 }),
      })
      .map(({ id, flags, name, upper, type, edns }) => {
        const mixed = (name + zoneName).replace(/./g, (char, at) => ((upper >> at) & 1 ? char.toUpperCase() : char));
        const labels = mixed.split('.').flatMap((label) => [label.length, ...Buffer.from(label, 'latin1')]);
        const header = [...u16(id), ...u16(flags), 0, 1, 0, 0, 0, 0, 0, edns ? 1 : 0];
        return Buffer.from([...header, ...labels, 0, ...u16(type), 0, 1, ...(edns ?? [])]);
      });
  const damage = (queries) =>
    fc.tuple(queries, fc.nat(), fc.nat(255), fc.constantFrom(0, 0, 0, -1, -5, 1)).map(([packet, at, byte, more]) => {
      const copy = Buffer.concat([packet], packet.length + more);
      if (more === 0) copy[at % copy.length] = byte;
      return copy;
    });

  it.each([
    ['three appliances', withMicroVms(zoneOf(3, (n) => n !== 1))],
    ['answers that must be cut', withMicroVms({ ...zoneOf(8), name: `${'y'.repeat(54)}.${'z'.repeat(55)}` })],
    ['no state yet', zoneOf(1)],
  ])('gives the bytes that the codec gives, with %s', (_, zone) => {
    const cache = new ReplyCache(zone);
    const queries = queriesFor(zone.name);
    const hex = (reply) => reply && `${reply.rcode} ${reply.bytes.toString('hex')}`;
    const property = fc.property(
      fc.oneof(queries, damage(queries)),
      fc.constantFrom('udp', 'tcp'),
      (packet, transport) => {
        const expected = hex(respond(zone, packet, transport));
        return [1, 2].every(() => hex(cache.respond(packet, transport)) === expected);
      },
    );
    fc.assert(property, { seed: 4, numRuns: 1200 });
  });

  it('takes queries that differ in id, case and cookie for the same', () => {
    const keys = new QueryKeys();
    const plain = query(SERVICE, 'SRV', { edns: {} });
    const other = query(SERVICE.toUpperCase(), 'SRV', { id: 2, edns: {} }).subarray(0, -2);
    const withCookie = Buffer.concat([other, Buffer.from([0, 12, 0, 10, 0, 8, 1, 2, 3, 4, 5, 6, 7, 8])]);
    expect(keys.keyOf(plain, 'udp')).toBeDefined();
    expect(keys.keyOf(withCookie, 'udp')).toBe(keys.keyOf(plain, 'udp'));
  });
});

describe.each([
  ['on its own thread', ''],
  ['in an emulated appliance', '1'],
])('the server, %s,', (_, emulated) => {
  const scope = suiteScope();
  const address = freshAddress();
  const view = new View();
  const metrics = new Registry();
  let { appliances } = zoneOf(2);
  let socket;

  const start = (registry) => {
    vi.stubEnv('WEFT_EMULATED', emulated);
    const zone = { zone: 'weft.internal', gatewayPort: 7443, appliances: () => appliances };
    const options = { ...zone, addresses: [address], port: 7053, view, log: quietLog, metrics: registry };
    return startDnsServer(options).finally(() => vi.unstubAllEnvs());
  };
  beforeAll(async () => {
    scope.add(await start(metrics));
    socket = createSocket('udp4');
    scope.defer(() => socket.close());
  });

  async function ask(name, type = 'A') {
    socket.send(query(`${name}.weft.internal`, type), 7053, address);
    const { header, answers } = Packet.parse((await once(socket, 'message'))[0]);
    const rcode = Object.keys(Packet.RCODE).find((key) => Packet.RCODE[key] === header.rcode);
    return answers.map((record) => record.address ?? record.port).join() || rcode;
  }
  const host = (address) => ({ status: { address } });
  const vm = (host, port, phase = 'Running') => ({
    project: 'acme',
    spec: {},
    status: { phase },
    internal: { claim: { host, ports: [{ guest: 80, host: port }] } },
  });
  const commit = (table, id, row) => view.apply(view.revision + 1, [{ table, id, row, bytes: 1 }]);

  it('knows the microVMs once the view is confirmed, and counts its answers', async () => {
    commit('hosts', 'h1', host('192.0.2.101'));
    commit('microvms', 'acme/web', vm('h1', 40_000));
    expect(await ask('web.acme.vm')).toBe('SERVFAIL');
    view.confirm(performance.now());
    expect([await ask('web.acme.vm'), await ask('web.acme.vm')]).toEqual(['192.0.2.101', '192.0.2.101']);
    expect((await metrics.getSingleMetric('weft_dns_queries_total').get()).values).toMatchObject([
      { labels: { rcode: 'NOERROR' }, value: 2 },
      { labels: { rcode: 'SERVFAIL' }, value: 1 },
    ]);
  });

  it('shows each commit in the very next answer', async () => {
    for (let n = 1; n <= 50; n++) {
      commit('hosts', 'h2', host(`192.0.2.${n}`));
      commit('microvms', 'acme/web', vm('h2', n));
      expect(await ask('_80._tcp.web.acme.vm', 'SRV')).toBe(`${n}`);
      commit('hosts', 'h2', host(`198.51.100.${n}`));
      expect(await ask('web.acme.vm')).toBe(`198.51.100.${n}`);
    }
    commit('hosts', 'h2', undefined);
    expect([await ask('web.acme.vm'), await ask('acme.vm'), await ask('vm')]).toEqual([
      'NXDOMAIN',
      'NOERROR',
      'NOERROR',
    ]);
    commit('microvms', 'acme/web', vm('h1', 1, 'Stopped'));
    expect([await ask('web.acme.vm'), await ask('acme.vm'), await ask('vm')]).toEqual(Array(3).fill('NXDOMAIN'));
  });

  it('forgets what a view that was loaded anew lacks', async () => {
    commit('microvms', 'acme/web', vm('h1', 1));
    const rows = new Rows();
    rows.set('hosts', 'h3', { id: 'h3', row: host('192.0.2.103'), bytes: 1 });
    rows.set('microvms', 'acme/db', { id: 'acme/db', row: vm('h3', 1), bytes: 1 });
    view.load(rows, view.revision + 10);
    expect([await ask('web.acme.vm'), await ask('db.acme.vm')]).toEqual(['NXDOMAIN', '192.0.2.103']);
  });

  it("follows the appliances' health, and keeps the microVMs", async () => {
    expect(await ask('api')).toBe('192.0.2.0,192.0.2.1');
    ({ appliances } = zoneOf(2, (n) => n === 1));
    await expect.poll(() => ask('api')).toBe('192.0.2.1');
    expect(await ask('db.acme.vm')).toBe('192.0.2.103');
  });

  it('says that its port is taken', async () => {
    await expect(start(new Registry())).rejects.toMatchObject({
      code: 'environment',
      message: expect.stringContaining(`DNS cannot listen on ${address}:7053: the port is in use`),
    });
  });

  if (emulated) return;

  it('answers while the agent is busy, but not while it hangs', async () => {
    const { dig } = await programs();
    const question = [`@${address}`, '-p', '7053', '+short', '+tries=1', '+timeout=1', 'db.acme.vm.weft.internal'];
    const askBlocking = () => spawnSync(dig, question, { encoding: 'utf8' }).stdout.trim();
    expect(askBlocking()).toBe('192.0.2.103');
    const deadline = performance.now() + 20_000;
    while (askBlocking() === '192.0.2.103') expect(performance.now()).toBeLessThan(deadline);
    expect(await ask('db.acme.vm')).toBe('192.0.2.103');
  });
});
