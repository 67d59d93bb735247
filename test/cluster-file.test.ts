import { readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { parse, stringify } from 'yaml';
import { writeClusterFolder } from '../src/cluster/cluster-folder.js';
import { readClusterInput } from '../src/cluster/cluster-input.js';
import { agentConfigSchema, nodeConfigSchema } from '../src/resources/config.js';
import { readBundle } from '../src/runtime/bundle.js';
import { createAuthority, createKey, issueCertificate } from '../src/runtime/certificates.js';
import { readConfig } from '../src/runtime/config-file.js';
import { packageFile, writeAtomic } from '../src/runtime/files.js';
import { newUser } from './support/cli.js';
import { tempDir, testScope } from './support/scope.js';

const a = { name: 'a', address: '192.0.2.1' };
const three = [a, { name: 'b', address: '192.0.2.2' }, { name: 'c', address: '192.0.2.3' }];
const SMALLEST = { name: 'prod', oidc: { issuer: 'https://dex.example.com' }, dcs: [a] };

function operator() {
  const home = tempDir(testScope());
  const out = join(home, 'out');
  const init = async (settings = {}, options?) => {
    writeFileSync(join(home, 'cluster.yaml'), stringify({ ...SMALLEST, ...settings }));
    return writeClusterFolder(out, await readClusterInput(join(home, 'cluster.yaml')), options);
  };
  return { home, out, init };
}

function snapshot(dir) {
  return readdirSync(dir, { recursive: true }).map((name) => [
    name,
    statSync(join(dir, name)).ino,
    statSync(join(dir, name)).mtimeMs,
  ]);
}

describe('weft cluster init', () => {
  it('turns the example into configs that agents and hosts read, and changes nothing when run again', async () => {
    const { home, json } = newUser(testScope());
    const init = () => json('cluster', 'init', '-f', packageFile('examples/cluster.yaml'), '--out', 'prod');
    expect((await init()).bundles.map(({ host, changed }) => [host, changed])).toEqual([
      ['gpu-a1', true],
      ['gpu-b1', true],
      ['gpu-c1', true],
    ]);
    expect(await readConfig(join(home, 'prod/c/agent.yaml'), agentConfigSchema)).toMatchObject({
      dc: 'c',
      oidc: { adminGroups: ['platform-team'] },
      proxy: { except: ['example.com'] },
      audit: { syslog: 'tls://logs.example.com:6514' },
    });
    expect(await readConfig(join(home, 'prod/c/node.yaml'), nodeConfigSchema)).toMatchObject({
      address: '203.0.113.1',
      dnsServers: ['192.0.2.1', '198.51.100.1', '203.0.113.10'],
      proxy: { url: 'http://proxy.example.com:3128' },
    });
    const before = snapshot(join(home, 'prod'));
    expect((await init()).bundles.some(({ changed }) => changed)).toBe(false);
    expect(snapshot(join(home, 'prod'))).toEqual(before);
  });

  it('keeps secrets from other users, and the admin key from hosts', async () => {
    const { out, init } = operator();
    await init();
    const readable = readdirSync(out, { recursive: true }).filter((name) => statSync(join(out, name)).mode & 0o077);
    expect(readable.sort()).toEqual(['ca.pem', 'client.yaml']);
    const { adminKey } = JSON.parse(readFileSync(join(out, 'cluster-keys.json'), 'utf8'));
    expect(Object.values(await readBundle(join(out, 'a'))).join()).not.toContain(adminKey.split('\n')[2]);
  });

  it('writes only what differs from the defaults, so that an earlier release can read it', async () => {
    const { out, init } = operator();
    await init({
      etcd: { election: '2s' },
      hosts: { publishedPorts: { from: 20000, to: 21000 }, gpus: { cards: ['0000:1b:00.0'] } },
    });
    const { 'agent.yaml': agent, 'node.yaml': node } = await readBundle(join(out, 'a'));
    expect(parse(agent).etcd).toEqual({ election: '2s' });
    expect(parse(agent).limits).toBeUndefined();
    expect(parse(node).confinement).toBeUndefined();
    expect(nodeConfigSchema.parse(parse(node))).toMatchObject({
      publishedPorts: { from: 20000, to: 21000 },
      gpus: { cards: ['0000:1b:00.0'] },
    });
  });

  it('gives an own certificate to appliances and its CA to clients, and takes them away again', async () => {
    const { home, out, init } = operator();
    const [company, key] = [await createAuthority('Example Corp'), createKey()];
    writeFileSync(
      join(home, 'tls.pem'),
      await issueCertificate(company, { name: 'weft', altNames: ['api.weft.internal'], publicKey: key }),
    );
    writeFileSync(join(home, 'key.pem'), key);
    writeFileSync(join(home, 'root.pem'), company.key + company.cert);
    const tls = { certFile: 'tls.pem', keyFile: 'key.pem', caFile: 'root.pem' };
    await expect(init({ tls: { ...tls, keyFile: 'root.pem' } })).rejects.toThrow('does not match');
    await init({ tls, trustedCaFile: 'root.pem' });
    expect((await readClusterInput(join(home, 'cluster.yaml'))).warnings).toEqual([
      expect.stringContaining('weft-a.weft.internal'),
    ]);
    expect(await readBundle(join(out, 'a'))).toMatchObject({ 'tls-key.pem': key, 'trusted-cas.pem': company.cert });
    const trusted = readFileSync(join(out, parse(readFileSync(join(out, 'client.yaml'), 'utf8')).caFile), 'utf8');
    expect(trusted).toBe(readFileSync(join(out, 'ca.pem'), 'utf8') + company.cert);
    await init();
    expect(readdirSync(join(out, 'a'))).not.toContain('tls-key.pem');
  });

  const bridge = { name: 'br0', prefixLength: 24, gateway: '192.0.2.254' };
  it.each([
    [{ dcs: three.slice(1) }, 'one DC or three'],
    [{ dcs: [{ ...a, address: '2001:db8::1' }] }, 'IPv4'],
    [{ dcs: [{ ...a, address: '127.0.0.1' }] }, '127.0.0.2 or above'],
    [{ dcs: [{ ...a, bridge }] }, 'give the host another'],
    [{ dcs: [{ ...a, host: { address: '192.0.2.9' } }] }, 'unless the appliance has a bridge'],
    [{ dcs: [{ ...a, bridge: { ...bridge, gateway: '10.0.0.1' }, host: { address: '192.0.2.9' } }] }, 'bridge.gateway'],
    [{ dcs: three.map((dc) => ({ ...dc, host: { name: 'same' } })) }, "another DC's host"],
    [{ dcs: [{ ...a, address: '10.213.0.9' }] }, 'hosts.network.subnet'],
    [{ etcd: { heartbeat: '500ms' } }, 'five times'],
    [{ dcs: three, etcd: { election: '5s' } }, 'moveLease'],
    [{ etcd: { quota: '1Gi' } }, 'appliance.ram'],
    [{ hosts: { publishedPorts: { from: 7000, to: 8000 } } }, "Weft's own port"],
    [{ ports: { gateway: 7446 } }, 'used twice'],
    [{ oidc: { issuer: 'http://dex.example.com' } }, 'https'],
    [{ timeServers: ['ntp; reboot'] }, 'timeServers'],
    [{ trustedCaFile: 'cluster.yaml' }, 'holds no certificate'],
    [{ resolver: [] }, 'resolver'],
  ])('refuses %j, and writes nothing', async (settings, message) => {
    const { home, init } = operator();
    await expect(init(settings)).rejects.toThrow(message);
    expect(readdirSync(home)).toEqual(['cluster.yaml']);
  });

  it('lets a cluster grow, and refuses what its appliances could not follow unless they are new', async () => {
    const { out, init } = operator();
    await init();
    expect((await init({ dcs: three })).changed).toEqual(['a', 'b', 'c']);
    const [before, ca] = [snapshot(out), readFileSync(join(out, 'ca.pem'), 'utf8')];
    await expect(init()).rejects.toThrow('DC b was at 192.0.2.2');
    await expect(init({ dcs: three, zone: 'other.internal' })).rejects.toThrow('the zone was weft.internal');
    expect(snapshot(out)).toEqual(before);
    const moved = (count) =>
      three.map((dc, index) => (index < count ? { ...dc, address: `192.0.2.${50 + index}` } : dc));
    await expect(init({ dcs: moved(2) })).rejects.toThrow('DC a was at');
    await init({ dcs: moved(1) });
    await init({ dcs: [{ ...a, address: '192.0.2.7' }] }, { newAppliances: true });
    expect(readFileSync(join(out, 'a/ca.pem'), 'utf8')).toBe(ca);
  });

  it.each(['ca.pem', 'a/tls.pem'])("does not write over the user's own %s", async (name) => {
    const { out, init } = operator();
    await writeAtomic(join(out, name), 'mine');
    const before = snapshot(out);
    await expect(init()).rejects.toThrow('new or empty folder');
    expect(snapshot(out)).toEqual(before);
  });

  it('never makes new keys for a folder that has lost them', async () => {
    const { out, init } = operator();
    await init();
    rmSync(join(out, 'cluster-keys.json'));
    await expect(init()).rejects.toThrow('put it back');
  });
});
