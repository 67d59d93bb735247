// The DNS snippets of the docs, unchanged, in a network namespace that has their addresses and no way out.

import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, expect, it } from 'vitest';
import { packageFile } from '../../src/runtime/files.js';
import { loadOrCreateClusterKeys, writeAgentPki } from '../../src/runtime/pki.js';
import { runProgram } from '../../src/runtime/processes.js';
import { provide } from '../../src/toolchain/tools.js';
import { launch, WEFT } from '../support/cli.js';
import { eventually } from '../support/eventually.js';
import { debian, fromConda, programs } from '../support/programs.js';
import { suiteScope, tempDir, testScope } from '../support/scope.js';

const ZONE = 'weft.corp.example';
const [APPLIANCE, ...LOST] = ['192.0.2.1', '198.51.100.1', '203.0.113.1'];
const [RESOLVER, PARENT, DEAD_FORWARDER] = ['10.0.0.53', '10.0.0.54', '10.0.0.55'];
/** No root answers here, so whatever is validated fails. */
const ROOT_DS = `1 8 2 ${'0'.repeat(64)}`;

const scope = suiteScope();
let tools;
let enter;

function snippet(file) {
  const blocks = readFileSync(packageFile('docs/corporate-network.md'), 'utf8').split('```');
  const block = blocks.find((each) => each.split('\n')[1]?.endsWith(` ${file}`));
  if (!block) throw new Error(`the docs have no snippet for ${file}`);
  return block;
}

function dig(server, name, type) {
  return runProgram([...enter, tools.dig, '+time=2', '+tries=1', `@${server}`, name, type], { okCodes: [0, 9] });
}

beforeAll(async () => {
  tools = {
    ...(await programs()),
    ...(await provide({ named: debian('named', 'bind9', 'usr/sbin/named') })),
    coredns: await fromConda('coredns'),
  };
  const addresses = [APPLIANCE, ...LOST, RESOLVER, PARENT, DEAD_FORWARDER].join(' ');
  const hold = `ip link set lo up; for each in ${addresses}; do ip address add $each dev lo; done; echo ready; exec sleep infinity`;
  const holder = launch(scope, ['setpriv', '--pdeathsig', 'KILL', 'unshare', '--net', 'sh', '-ec', hold]);
  await eventually(() => holder.stdout + holder.stderr, 'ready\n');
  enter = ['nsenter', '--target', String(holder.child.pid), '--net'];

  const dir = tempDir(scope);
  const dc = { name: 'a', address: APPLIANCE };
  await writeAgentPki(join(dir, 'pki'), await loadOrCreateClusterKeys(join(dir, 'keys.json')), dc, ZONE);
  const config = {
    dc: 'a',
    dcs: [dc],
    zone: ZONE,
    dataDir: 'agent',
    pkiDir: 'pki',
    oidc: { issuer: 'http://127.0.0.1:7457' },
  };
  writeFileSync(join(dir, 'agent.yaml'), JSON.stringify(config));
  launch(scope, [...enter, ...WEFT, 'agent', '--config', join(dir, 'agent.yaml')]);
  await eventually(() => dig(APPLIANCE, `api.${ZONE}`, 'A'), expect.stringContaining('status: NOERROR'));
});

/** Runs a server for the current test, in a folder with its `config` and the parent's zone file. */
function serve(command, config) {
  const own = testScope();
  const dir = tempDir(own);
  const apex = `$TTL 300\n@ IN SOA ns admin 1 3600 600 86400 300\n@ IN NS ns\nns IN A ${PARENT}\n`;
  writeFileSync(join(dir, 'parent.zone'), apex + snippet('corp.example.zone'));
  writeFileSync(join(dir, 'config'), config);
  launch(own, [...enter, ...command, join(dir, 'config')], { cwd: dir });
}

function bind(config) {
  const options = `options {
    directory "."; pid-file none; session-keyfile none; listen-on { ${RESOLVER}; }; listen-on-v6 { none; };
    allow-recursion { any; }; dnssec-validation yes; forward only; forwarders { ${DEAD_FORWARDER}; };`;
  const anchor = `trust-anchors { . static-ds ${ROOT_DS.replace(/\w+$/, '"$&"')}; }; controls { };`;
  serve([tools.named, '-g', '-n', '1', '-c'], anchor + config.replace('options {', options));
}

function unbound(config) {
  const settings = `server:
    interface: ${RESOLVER}
    access-control: 0.0.0.0/0 allow
    username: ""
    chroot: ""
    pidfile: ""
    directory: ""
    use-syslog: no
    do-ip6: no
    trust-anchor: ". DS ${ROOT_DS}"
    private-address: 192.0.2.0/24\n`;
  serve([tools.unbound, '-d', '-c'], settings + config);
}

function coreDns(address, config) {
  serve([tools.coredns, '-conf'], config.replace('{', `{\nbind ${address}`));
}

const through = (name, type) => expect.poll(() => dig(RESOLVER, `${name}.${ZONE}`, type));

async function expectTheZone() {
  await through('_weft._tcp', 'SRV').toMatch(/\s[0-5]\s+IN\s+SRV\s+0 33 7443 weft-a\.weft\.corp\.example\./);
  await through('api', 'A').toMatch(/^api\S+\s+[0-5]\s+IN\s+A\s+192\.0\.2\.1$/m);
  await through('nope', 'A').toContain('status: NXDOMAIN');
}

it.each([
  ['BIND', () => bind(snippet('named.conf'))],
  ['Unbound', () => unbound(snippet('unbound.conf'))],
  ['CoreDNS', () => coreDns(RESOLVER, snippet('Corefile'))],
])('%s finds the zone by its snippet', async (_, start) => {
  start();
  await expectTheZone();
});

it('BIND follows the delegation in a parent that it serves', async () => {
  bind(`options { validate-except { "corp.example"; }; };
    zone "corp.example" { type primary; file "parent.zone"; forwarders { }; };`);
  await expectTheZone();
});

it('Unbound follows the delegation in a parent that CoreDNS serves', async () => {
  coreDns(PARENT, 'corp.example {\nfile parent.zone\n}');
  await eventually(() => dig(PARENT, ZONE, 'NS'), expect.stringContaining(`weft-c.${ZONE}`));
  unbound(
    `domain-insecure: corp.example\nprivate-domain: corp.example\nstub-zone:\nname: corp.example\nstub-addr: ${PARENT}\n`,
  );
  await expectTheZone();
});

it('BIND does validate here, so that the zone fails without its exemption', async () => {
  bind(snippet('named.conf').replace(/validate-except.*/, ''));
  await expect.poll(() => dig(RESOLVER, `api.${ZONE}`, 'A')).toContain('status: SERVFAIL');
});
