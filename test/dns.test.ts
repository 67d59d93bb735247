import { randomInt } from 'node:crypto';
import { createSocket } from 'node:dgram';
import { Resolver } from 'node:dns/promises';
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { connect } from 'node:net';
import { join } from 'node:path';
import { Packet } from 'dns2';
import fc from 'fast-check';
import { beforeAll, describe, expect, it } from 'vitest';
import { respond } from '../src/dns-server/wire.js';
import { runProgram } from '../src/runtime/processes.js';
import { startAppliance } from './support/appliance.js';
import { launch } from './support/cli.js';
import { programs } from './support/programs.js';
import { suiteScope, tempDir, testScope } from './support/scope.js';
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
