// No text of a tenant's may reach a command line or a ruleset on the host, even if a schema let it through.
import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { assignmentSchema } from '../src/resources/guest.js';
import { networkConfigSchema } from '../src/resources/isolation.js';
import { firewallRules } from '../src/vmm/firewall.js';
import { jailedCommand } from '../src/vmm/jailer.js';
import { qemuArgs } from '../src/vmm/qemu-args.js';
import { userNetwork } from '../src/vmm/user-network.js';

const NASTY = [
  'a,file=/etc/shadow',
  'a" init=/bin/sh "',
  "a'b",
  'a\nflush ruleset',
  '../../etc',
  '-runas',
  '$(id)',
  'a\0',
];
const ID = '0123456789abcdef0123';

function launchWith(text) {
  return {
    ...Object.fromEntries(
      ['project', 'hostname', 'image', 'pullSecret', 'user', 'workdir', 'gpuType'].map((field) => [field, text]),
    ),
    entrypoint: { args: [text] },
    command: [text],
    env: { [text]: text },
    secrets: [{ name: text, key: text, env: text, file: text }],
    volumes: [{ uid: ID, bytes: 2 ** 20, path: text, readOnly: false, used: false }],
    vcpu: 1,
    ramBytes: 2 ** 27,
    scratchBytes: 2 ** 20,
    ports: [{ guest: 80, host: 20000 }],
    gpus: [],
  };
}

async function whatTheHostRuns(launch, folder = '/node') {
  const link = await userNetwork('10.0.0.5', false).attach(folder, launch);
  const plan = { instance: ID, launch, link, rootDisk: `${folder}/root`, volumeDisks: [`${folder}/volume`] };
  const args = (files?) => qemuArgs(plan, { kernel: '/kernel', initrd: '/initrd' }, { kind: 'tcg', tscKhz: 1 }, files);
  const jail = { jailer: '/jailer', qemu: process.execPath, firstUid: 1e9, namespaces: true };
  const leases = [{ address: '10.213.0.2', project: launch.project, mark: 1, ports: launch.ports }];
  return {
    plain: args(),
    jailed: jailedCommand(jail, { dir: folder, devices: [], folders: [], offline: true }, args),
    rules: firewallRules({
      config: networkConfigSchema.parse({}),
      address: '10.0.0.5',
      leases,
      gateways: [],
      appliances: [],
    }),
  };
}

describe("a tenant's text", () => {
  it("changes nothing in QEMU's arguments, the kernel's, the jailer's or the firewall", async () => {
    const harmless = await whatTheHostRuns(launchWith('harmless'));
    expect(JSON.stringify(harmless)).not.toContain('harmless');
    const property = fc.asyncProperty(fc.string({ unit: 'binary' }), async (text) => {
      expect(await whatTheHostRuns(launchWith(text))).toEqual(harmless);
    });
    await fc.assert(property, { seed: 1, numRuns: 50, examples: NASTY.map((text) => [text]) });
  });

  it.each(NASTY)('is refused by the node where a number or an id belongs: %j', (text) => {
    const accepts = ({ uid = ID, id = ID, ...changes }) =>
      assignmentSchema.safeParse({
        uid,
        remove: false,
        instance: { id, stop: false, launch: { ...launchWith('a'), ...changes } },
      }).success;
    expect(accepts({})).toBe(true);
    const changes = [
      ...['uid', 'id', 'vcpu', 'ramBytes', 'scratchBytes'].map((field) => ({ [field]: text })),
      { ports: [{ guest: text, host: 1 }] },
      { ports: [{ guest: 1, host: text }] },
      { gpus: [text] },
      { volumes: [{ uid: text, bytes: 1, path: '/a', readOnly: false, used: false }] },
    ];
    expect(changes.filter(accepts)).toEqual([]);
  });

  it("is not the only danger: a comma in the admin's folder stays in the path", async () => {
    const { plain } = await whatTheHostRuns(launchWith('a'), '/a,readonly=off');
    expect(plain.join(' ')).toContain('file=/a,,readonly=off/root');
  });
});
