// Real daemons and guests, in namespaces made here. Whatever a guest cannot reach is shown to be there for another caller.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, describe, expect, it } from 'vitest';
import { launch, newUser, startDev, TINY, WEFT } from '../support/cli.js';
import { suiteScope, testScope } from '../support/scope.js';
import { APPLIANCE, startSite } from '../support/site.js';

const [PUBLIC, DENIED, ALLOWED, PRIVATE, LINK_LOCAL] = [
  '203.0.113.10',
  '203.0.113.200',
  '10.50.0.1',
  '10.60.0.1',
  '169.254.7.7',
];
const [HOST, OTHER_ADDRESS, ROUTER] = ['10.99.0.2', '10.99.0.3', '10.213.0.1'];
const HELLO = expect.stringMatching(/^hello/);
const NETWORK = { allow: ['10.50.0.0/16', '10.99.0.0/24', '169.0.0.0/8'], deny: ['203.0.113.128/25'] };

const scope = suiteScope();
let site;
let machine;
let world;

beforeAll(async () => {
  site = await startSite(scope, [PUBLIC, DENIED, ALLOWED, PRIVATE, LINK_LOCAL]);
  ({ machine, world } = site);
  await world.serve('tcp=0.0.0.0:8000', `chatty=${PUBLIC}:53`);
  await machine.serve('tcp=0.0.0.0:8000', `tcp=${OTHER_ADDRESS}:7443`, 'tcp=127.0.0.1:8001', 'dns=127.0.0.53:53');
});

/** How many packets that `match` come to a hook of the machine's bridges, at each priority, while `act` runs. */
async function count(hook, priorities, match, act) {
  const chains = priorities.map(
    (each, n) => `chain c${n} { type filter hook ${hook} priority ${each}; ${match} counter; };`,
  );
  await machine.sh(`nft 'table bridge probe { ${chains.join(' ')} }'`);
  await act();
  const listing = await machine.sh('nft list table bridge probe; nft delete table bridge probe');
  return [...listing.matchAll(/packets (\d+)/g)].map(([, packets]) => Number(packets));
}

describe('a bridge', () => {
  let host;
  let web;
  let db;
  let rival;

  beforeAll(async () => {
    host = await site.addHost('first', HOST, { network: NETWORK });
    [web, db, rival] = await site.runGuests(host, 'acme/web', 'acme/db', 'rival/spy');
  });

  it("takes a guest outside under the host's address, within the lists", async () => {
    for (const open of [PUBLIC, ALLOWED]) expect(await web.call(open, 8000)).toBe(`hello ${HOST}\n`);
    for (const closed of [DENIED, PRIVATE, LINK_LOCAL]) {
      expect(await machine.call(closed, 8000)).toEqual(HELLO);
      expect(await web.call(closed, 8000)).toBe('');
    }
  });

  it("resolves names through the host's loopback resolver, and the cluster's from its appliance", async () => {
    expect(await web.sh('nc -w 1 example.test 8000 </dev/null')).toEqual(HELLO);
    expect(await web.sh('nslookup -type=a db.acme.vm.weft.internal')).toContain(`Address: ${HOST}`);
    const dig = `${site.tools.dig} +short +tcp +time=1 +tries=1 @${ROUTER} weft-a.weft.internal`;
    expect(await machine.sh(dig)).toBe(`${APPLIANCE}\n`);
  });

  it("opens the gateway's port and no other of the appliance, though its range is allowed", async () => {
    const connects = (port) => web.sh(`nc -w 1 ${APPLIANCE} ${port} -e echo >/dev/null 2>&1; echo $?`);
    await expect.poll(() => connects(7443)).toBe('0\n');
    for (const port of [53, 7444, 7479, 7490, 8000]) {
      await machine.sh(`${site.tools.busybox} nc -w 1 ${APPLIANCE} ${port} -e true`);
      expect(await connects(port)).toBe('1\n');
    }
    expect(await web.call('10.99.0.1', 8000)).toEqual(HELLO);
    expect(JSON.parse(readFileSync(join(host.nodeDir, 'bridge.json'), 'utf8')).appliances).toEqual([APPLIANCE]);
  });

  it("closes the host's services on each of its addresses", async () => {
    for (const address of [HOST, OTHER_ADDRESS, ROUTER]) {
      expect(await machine.call(address, 8000)).toEqual(HELLO);
      expect(await web.call(address, 8000)).toBe('');
    }
  });

  it.each([0, 1])("joins a project's guests and parts it from others, with bridge-nf-call-iptables=%i", async (on) => {
    await machine.sh(`echo ${on} > /proc/sys/net/bridge/bridge-nf-call-iptables`);
    const routed = (guest) =>
      guest.sh(
        `ip route add ${db.address} via ${ROUTER}; nc -w 1 ${db.address} 81 </dev/null 2>/dev/null; ip route del ${db.address}`,
      );
    // Knowing the MAC, it needs no answer to ARP.
    const mac = (await db.sh('cat /sys/class/net/eth0/address')).trim();
    await rival.sh(`arp -s ${db.address} ${mac}`);
    const ways = async (guest) => [
      await guest.call(db.address, 81),
      await routed(guest),
      await guest.call(HOST, db.published(80)),
    ];
    expect(await ways(web)).toEqual([HELLO, HELLO, HELLO]);
    expect(await db.call(HOST, db.published(80))).toEqual(HELLO);
    expect(
      await count('postrouting', [0], `ip saddr ${rival.address}  ip daddr ${db.address}`, async () => {
        expect(await ways(rival)).toEqual(['', '', '']);
      }),
    ).toEqual([0]);
    expect(await rival.call(PUBLIC, 8000)).toEqual(HELLO);
  });

  it('lets in only published ports, from outside and from the host', async () => {
    await world.sh(`ip route add 10.213.0.0/20 via ${HOST}`);
    for (const caller of [world, machine]) {
      expect(await caller.call(HOST, db.published(80))).toEqual(HELLO);
      expect(await Promise.all([caller.call(db.address, 80), caller.call(db.address, 81)])).toEqual(['', '']);
    }
    expect(await world.call(HOST, 8000)).toEqual(HELLO);
    expect(await world.call(ROUTER, 8000)).toBe('');
  });

  it("lets only its host's root reach a replica's port, and no guest reach the proxy", async () => {
    const { hosts } = site.client;
    const functions = site.client.functions('acme');
    const command = [
      'sh',
      '-c',
      'mkdir /w; echo hello >/w/index.html; httpd -p 80 -h /w; exec nc -ll -p 81 -e echo hello',
    ];
    const leases = () => readFileSync(join(host.nodeDir, 'firewall.nft'), 'utf8');
    await hosts.put(host.name, { spec: { az: 'a' } });
    await functions.put('served', {
      spec: { image: 'busybox', flavor: 'tiny', command, port: 80, health: { path: '/' }, scale: { min: 1 } },
    });
    await expect.poll(async () => (await functions.get('served')).status.ready).toBe(1);
    await hosts.put(host.name, { spec: { az: 'a', cordoned: true } });
    const [, address] = /([\d.]+) \. 80 } jump to_replica/.exec(leases());
    const connects = (place, to, port, prefix = '') =>
      place.sh(`${prefix} nc -w 1 ${to} ${port} -e true >/dev/null 2>&1 && echo yes || echo no`);
    const { busybox } = site.tools;
    const asNobody = (to, port) =>
      machine.sh(
        `setpriv --reuid 65534 timeout 2 bash -c ': </dev/tcp/${to}/${port}' 2>/dev/null && echo yes || echo no`,
      );
    const ways = {
      root: connects(machine, address, 80, busybox),
      rootToAnotherPort: connects(machine, address, 81, busybox),
      nobody: asNobody(address, 80),
      nobodyToProxy: asNobody(HOST, 7447),
      outside: connects(world, address, 80, busybox),
      rival: connects(rival, address, 80),
      guestToProxy: connects(web, HOST, 7447),
    };
    const open = await Promise.all(
      Object.entries(ways).map(async ([way, said]) => ((await said) === 'yes\n' ? way : [])),
    );
    expect(open.flat()).toEqual(['root', 'nobodyToProxy']);
    expect(await web.call(address, 81)).toEqual(HELLO);
    await functions.delete('served');
    await expect.poll(leases).not.toContain('jump to_replica');
  });

  it("drops frames with another's address or MAC, and IPv6", async () => {
    const ping = `ping -c 1 -W 1 ${PUBLIC}`;
    const fate = async (match, script) => {
      const [sent, passed] = await count('prerouting', [-400, -200], match, () => rival.sh(script));
      return sent === 0 ? 'not sent' : passed > 0 ? 'passed' : 'dropped';
    };
    const borrowing = (script) =>
      `ip address add ${db.address}/32 dev eth0; ${script}; ip address del ${db.address}/32 dev eth0`;
    const arping = (from) => `arping -c 1 -w 1 -I eth0 -s ${from} ${ROUTER}`;
    const mac = (await db.sh('cat /sys/class/net/eth0/address')).trim();
    const underMac = `own=$(cat /sys/class/net/eth0/address); ip link set eth0 address ${mac}
      arp -s ${ROUTER} 02:77:0a:d5:00:01; ${ping}; ip link set eth0 address $own`;
    expect(await fate('ip protocol icmp', ping)).toBe('passed');
    expect(await fate(`arp saddr ip ${rival.address}`, arping(rival.address))).toBe('passed');
    expect(await fate('ip protocol icmp', borrowing(`${ping} -I ${db.address}`))).toBe('dropped');
    expect(await fate(`arp saddr ip ${db.address}`, borrowing(arping(db.address)))).toBe('dropped');
    expect(await fate('ip protocol icmp', underMac)).toBe('dropped');
    expect(await fate('ether type ip6', 'ping -6 -c 1 -W 1 -I eth0 ff02::1')).toBe('dropped');
  });

  it("gets nothing to the host, and teaches the bridge nothing, by frames to LLDP's address", async () => {
    await machine.sh(`nft 'table inet probe { chain early { type filter hook prerouting priority -400; udp dport 5555 counter; };
      chain late { type filter hook input priority 0; udp dport 5555 counter; }; }'`);
    const mac = (await db.sh('cat /sys/class/net/eth0/address')).trim();
    const portOfMac = () => machine.sh(`bridge fdb show br weft0 | grep ${mac}`);
    await db.call(PUBLIC, 8000);
    const before = await portOfMac();
    await rival.sh(`own=$(cat /sys/class/net/eth0/address); ip link set eth0 address ${mac}; arp -s ${ROUTER} 01:80:c2:00:00:0e
      timeout 1 nslookup -port=5555 a ${HOST}; ip link set eth0 address $own; arp -d ${ROUTER}`);
    const listing = await machine.sh('nft list table inet probe; nft delete table inet probe');
    expect([...listing.matchAll(/packets (\d+)/g)].map(([, packets]) => packets !== '0')).toEqual([true, false]);
    expect(await portOfMac()).toBe(before);
  });

  it('does not make the host a router for others', async () => {
    await machine.sh(
      `ip link add side type veth peer name side netns ${world.pid}; ip address add 10.98.0.1/24 dev side; ip link set side up`,
    );
    await world.sh(`ip link set side up; ip route add 10.98.0.0/24 via ${HOST}`);
    const chain = (name, priority) =>
      `chain ${name} { type filter hook forward priority ${priority}; oifname side counter; };`;
    await machine.sh(`nft 'table inet probe { ${chain('before', -100)} ${chain('after', 100)} }'`);
    await world.call('10.98.0.2', 8000);
    const listing = await machine.sh('nft list table inet probe; nft delete table inet probe');
    expect([...listing.matchAll(/packets (\d+)/g)].map(([, packets]) => packets !== '0')).toEqual([true, false]);
  });

  it('holds while the daemon is dead, and takes new lists at a restart without cutting a connection', async () => {
    const shell = launch(testScope(), [...machine.enter, site.tools.busybox, 'nc', HOST, web.published(23)], {
      stdio: 'pipe',
    });
    const echoes = async (word) => {
      shell.child.stdin.write(`${word}\n`);
      await expect.poll(() => shell.stdout).toContain(word);
    };
    shell.child.stdin.write(`exec nc ${PUBLIC} 8000\n`);
    await expect.poll(() => shell.stdout).toEqual(HELLO);
    host.daemon.child.kill('SIGKILL');
    await host.daemon.done;
    await echoes('without');
    expect([await web.call(db.address, 81), await web.call(ALLOWED, 8000)]).toEqual([HELLO, HELLO]);
    expect([await rival.call(db.address, 81), await rival.call(HOST, 8000)]).toEqual(['', '']);

    const moved = await host.start({ network: { subnet: '10.214.0.0/24' } }).done;
    expect(moved.stderr).toContain('drain this host before you change');
    expect((await host.start({ network: { mode: 'user' } }).done).stderr).toContain(
      'drain this host before you change',
    );
    host.start({ network: { allow: ['10.60.0.0/16'] } });
    await expect.poll(() => web.call(PRIVATE, 8000)).toEqual(HELLO);
    expect(await web.call(ALLOWED, 8000)).toBe('');
    await echoes('again');
  });

  it('puts back rules that another program flushed', async () => {
    const logged = () => host.daemon.stdout + host.daemon.stderr;
    expect(logged()).not.toContain('is now back');
    await machine.sh('nft flush chain inet weft_weft0 input');
    await expect.poll(logged).toContain('is now back');
    expect(await web.call(HOST, 8000)).toBe('');
    await machine.sh('nft flush ruleset');
    await expect.poll(() => world.call(HOST, web.published(80))).toEqual(HELLO);
    expect(await web.call(HOST, 8000)).toBe('');
    await expect.poll(() => logged().match(/is now back/g)).toHaveLength(2);
  });

  describe('beside a second one', () => {
    // One address, so that the next guest gets it again. The second gateway is on this very machine.
    const network = { bridge: 'weft1', subnet: '10.214.0.0/30', allow: ['10.0.0.0/8'] };
    const servers = [`https://${APPLIANCE}:7443`, `https://${OTHER_ADDRESS}:7443`];
    let second;
    let first;

    beforeAll(async () => {
      second = await site.addHost('second', OTHER_ADDRESS, { network, servers, dnsServers: undefined });
      [first] = await site.runGuests(second, 'acme/first');
    });

    it("reaches a gateway on the host's own address, and nothing on the other bridge", async () => {
      expect(await first.call(OTHER_ADDRESS, 7443)).toEqual(HELLO);
      expect(await first.call(OTHER_ADDRESS, 8000)).toBe('');
      expect(await first.sh('nslookup -type=a api.weft.internal')).toContain(`Address: ${APPLIANCE}`);
      expect(await first.call(rival.address, 81)).toBe('');
      expect(await first.call(HOST, rival.published(80))).toBe('');
      expect(await rival.call(rival.address, 81)).toEqual(HELLO);
    });

    it("gives an address's next holder none of the last one's traffic, and leaves no tap behind", async () => {
      const strays = async (guest) =>
        Number((await guest.sh("awk '/^Udp: [0-9]/ { print $3 }' /proc/net/snmp")).trim());
      await first.sh(`timeout 1 nslookup -type=a example.test ${PUBLIC}`);
      await expect.poll(() => strays(first)).toBeGreaterThan(2);
      await site.client.microvms('acme').delete('first');
      await expect.poll(() => machine.sh('ip -oneline link; ip neigh')).not.toMatch(/weft1-|10\.214\.0\.2.*PERMANENT/);
      const [next] = await site.runGuests(second, 'rival/next');
      expect(next.address).toBe(first.address);
      expect(await machine.sh('cat /proc/net/nf_conntrack')).toMatch(`src=${first.address} dst=${PUBLIC}`);
      expect(await next.call(PUBLIC, 8000)).toEqual(HELLO);
      expect(await strays(next)).toBe(0);
    });

    it("refuses another daemon's bridge, and its subnet", async () => {
      second.daemon.child.kill();
      await second.daemon.done;
      expect((await second.start({ network: {} }).done).stderr).toContain(
        `the link weft0 is not this host's ("weft:first")`,
      );
      await machine.sh('ip link add br-lan type bridge');
      expect((await second.start({ network: { bridge: 'br' } }).done).stderr).toContain('br-lan would be taken');
      expect((await second.start({ network: { bridge: 'weft2' } }).done).stderr).toContain(
        'has a route to 10.213.0.0/20',
      );
    });
  });
});

describe('user networking', () => {
  let closed;
  let open;

  beforeAll(async () => {
    const hosts = await Promise.all([
      site.addHost('closed', '10.99.0.4', { network: { mode: 'user' } }),
      site.addHost('open', '10.99.0.5', { network: { mode: 'user', egress: true } }),
    ]);
    [closed] = await site.runGuests(hosts[0], 'acme/closed');
    [open] = await site.runGuests(hosts[1], 'acme/open');
  });

  // The last is QEMU's way to the host's loopback, which docs/network.md warns of.
  it.each([
    [PUBLIC, 8000],
    ['example.test', 8000],
    [HOST, 8000],
    ['10.0.2.2', 8001],
  ])('reaches %s:%i only with egress', async (address, port) => {
    expect(await open.call(address, port)).toEqual(HELLO);
    expect(await closed.sh(`timeout 2 nc ${address} ${port} </dev/null 2>/dev/null`)).not.toEqual(HELLO);
  });

  it('is what dev mode uses, with egress after --allow-egress', async () => {
    const scope = testScope();
    const user = newUser(scope, { command: [...machine.enter, ...WEFT] });
    const dev = await startDev(scope, user, { args: ['--allow-egress'] });
    expect(dev.run.stderr).toContain('warning: with --allow-egress');
    await user.weft('microvm', 'run', 'caller', ...TINY, '--', 'nc', PUBLIC, '8000');
    await expect.poll(async () => (await user.weft('microvm', 'logs', 'caller')).stdout).toContain('hello');
  });

  it('lets in published ports either way', async () => {
    expect(await world.call('10.99.0.4', closed.published(80))).toEqual(HELLO);
    expect(await world.call('10.99.0.5', open.published(80))).toEqual(HELLO);
  });
});
