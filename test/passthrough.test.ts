import { mkdirSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { checkGpus } from '../src/dev/doctor.js';
import { Guests } from '../src/node-daemon/guests.js';
import { gpuConfigSchema } from '../src/resources/gpu.js';
import { runProgram } from '../src/runtime/processes.js';
import { Passthrough } from '../src/vmm/passthrough.js';
import { Pci, StuckDevice } from '../src/vmm/pci.js';
import { qemuCommand } from '../src/vmm/qemu-args.js';
import { quietLog, tempDir, testScope } from './support/scope.js';
import { models, TreePci } from './support/sysfs.js';

const at = (bus, fn = 0) => `0000:${bus}:00.${fn}`;
const RTX_HOST = {
  [at('00')]: { ...models.bridge, group: 7 },
  [at('41')]: { ...models.rtx, group: 7, numa: -1 },
  [at('41', 1)]: { ...models.audio, group: 7 },
  [at('61')]: { ...models.rtx, group: 8 },
};
const BOARD = Array.from({ length: 8 }, (_, n) => at(`1${n}`));
const SWITCHES = [at('05'), at('06')];
const HGX_HOST = Object.fromEntries(
  [...BOARD, ...SWITCHES].map((address, n) => [
    address,
    { ...(n < 8 ? models.h200 : models.nvSwitch), group: n, numa: n >> 2 },
  ]),
);

function migHost(files) {
  const slice = (group) => ({ ...models.h200, bars: [2n ** 25n], group, files, links: { physfn: at('1b') } });
  const card = {
    ...models.h200,
    group: 1,
    files: { sriov_numvfs: 2 },
    links: { virtfn0: at('1b', 2), virtfn1: at('1b', 3) },
  };
  return { [at('1b')]: card, [at('1b', 2)]: slice(2), [at('1b', 3)]: slice(3) };
}
const VENDOR_ROUTE = {
  'nvidia/current_vgpu_type': 0,
  'nvidia/creatable_vgpu_types': 'ID    : vGPU Name\n1400  : NVIDIA H200X-1-18C\n1403  : NVIDIA H200X-3-71C',
};
const MDEV_ROUTE = {
  'mdev_supported_types/nvidia-1400/name': 'NVIDIA H200X-1-18C',
  'mdev_supported_types/nvidia-1403/name': 'NVIDIA H200X-3-71C',
};
const SLICED = { mig: { [at('1b')]: ['1g.18gb', '3g.71gb'] } };

async function host(devices, settings) {
  const dir = tempDir(testScope());
  const pci = new TreePci(join(dir, 'sys'), devices);
  const config = gpuConfigSchema.parse({ firmware: process.execPath, ...settings });
  const reopen = () => Passthrough.open(dir, pci, config);
  const guest = (letter) => {
    mkdirSync(join(dir, 'guests', letter.repeat(20)), { recursive: true });
    return join(dir, 'guests', letter.repeat(20));
  };
  return { dir, pci, config, reopen, guest, passthrough: await reopen(), before: pci.bindings() };
}

function commandFor(devices) {
  const plan = {
    instance: 'x',
    launch: { ports: [], vcpu: 1, ramBytes: 2 ** 38 },
    rootDisk: 'root',
    volumeDisks: [],
    link: { netdev: 'user' },
    devices,
  };
  return qemuCommand('qemu', plan, { kernel: 'kernel', initrd: 'initrd' }, { kind: 'kvm' }).join(' ');
}

describe('the inventory', () => {
  it('has only the cards that are handed to Weft, with their groups, NUMA nodes and BARs', async () => {
    const rtx = await host(RTX_HOST, { cards: [at('41'), at('41', 1)] });
    expect(rtx.passthrough.inventory().gpus).toEqual([
      { type: 'nvidia-rtx-6000-ada', address: at('41'), iommuGroup: 7, bars: ['16Mi', '256Mi'] },
    ]);
    await expect(rtx.passthrough.attach(rtx.guest('a'), [at('61')])).rejects.toThrow('does not hand it to Weft');
    expect(rtx.pci.writes).toEqual([]);
    const { gpus, nvSwitches } = (await host(HGX_HOST, { cards: BOARD })).passthrough.inventory();
    expect([gpus.length, nvSwitches]).toEqual([8, 2]);
    expect(gpus[5]).toEqual({
      type: 'nvidia-h200',
      address: at('15'),
      iommuGroup: 5,
      numaNode: 1,
      bars: ['16Mi', '256Gi', '32Mi'],
    });
  });

  it('has a sliced card as its slices only', async () => {
    const { gpus } = (await host(migHost(VENDOR_ROUTE), { ...SLICED, cards: [at('1b')] })).passthrough.inventory();
    expect(gpus.map(({ type, address, card, problem }) => [type, address, card, problem])).toEqual([
      ['nvidia-h200-mig-1g.18gb', at('1b', 2), at('1b'), undefined],
      ['nvidia-h200-mig-3g.71gb', at('1b', 3), at('1b'), undefined],
    ]);
  });

  it.each([
    ['no IOMMU', { [at('1b')]: models.h200 }, {}],
    [
      'also holds 0000:1c:00.0 (i40e)',
      { [at('1b')]: { ...models.h200, group: 1 }, [at('1c')]: { ...models.nic, group: 1 } },
      {},
    ],
    ['no such PCI device', {}, {}],
    ['does not know the PCI id 10de:2901', { [at('1b')]: { ...models.h200, id: '10de:2901', group: 1 } }, {}],
    ['need OVMF', { [at('1b')]: { ...models.h200, group: 1 } }, { firmware: '/absent' }],
    ['cannot be given whole', migHost(VENDOR_ROUTE), {}],
    ['offers no type for 1g.18gb', migHost({}), SLICED],
    ['more than seven compute slices', migHost(VENDOR_ROUTE), { mig: { [at('1b')]: ['7g.141gb', '1g.18gb'] } }],
    ['has no MIG', { [at('1b')]: { ...models.rtx, group: 1 } }, SLICED],
  ])('and the doctor report a card that is of no use: %s', async (problem, devices, settings) => {
    const { passthrough, pci, config } = await host(devices, { cards: [at('1b')], ...settings });
    expect(passthrough.inventory().gpus[0].problem).toContain(problem);
    expect((await checkGpus(pci, config, true))[1]).toMatchObject({
      state: 'fail',
      detail: expect.stringContaining(problem),
    });
  });
});

describe('a write to sysfs', () => {
  it("arrives, names the kernel's refusal, and is given up if it hangs", async () => {
    const pci = new Pci(tempDir(testScope()));
    mkdirSync(pci.pathOf(''), { recursive: true });
    await pci.write('plain', 'vfio-pci');
    expect(pci.read('plain')).toBe('vfio-pci');
    symlinkSync('/dev/full', pci.pathOf('refuses'));
    await expect(pci.write('refuses', '1')).rejects.toThrow(/cannot write .*refuses.*No space left on device$/s);
    await runProgram(['mkfifo', pci.pathOf('hangs')]);
    await expect(new Pci(pci.sysfs, 100).write('hangs', '1')).rejects.toBeInstanceOf(StuckDevice);
  });
});

describe('passthrough', () => {
  it("binds all of a card's group but its bridge, refuses it to a second guest, and gives it back reset", async () => {
    const { passthrough, pci, guest, before } = await host(RTX_HOST, { cards: [at('41')] });
    const command = commandFor(await passthrough.attach(guest('a'), [at('41')]));
    expect(pci.list('devices').map((address) => pci.driverOf(address))).toEqual([
      'pcieport',
      'vfio-pci',
      'vfio-pci',
      'nouveau',
    ]);
    expect(command).toMatch(
      /-machine q35.* pcie-root-port,id=port0.*host=0000:41:00.0,bus=port0,addr=0.0.*multifunction=on.*host=0000:41:00.1,bus=port0,addr=0.1/,
    );
    await expect(passthrough.attach(guest('b'), [at('41')])).rejects.toThrow('still held');
    await passthrough.release(guest('a'));
    expect(pci.writes).toContain(`devices/${at('41')}/reset`);
    expect(pci.bindings()).toEqual(before);
  });

  it('sizes the window and memlock, and gives the NVSwitches to a guest with the whole board only', async () => {
    const { passthrough, guest } = await host(HGX_HOST, { cards: BOARD });
    const one = commandFor(await passthrough.attach(guest('a'), [BOARD[0]]));
    expect(one).toMatch(
      new RegExp(`^prlimit --memlock=${257 * 2 ** 30} .*host-phys-bits=on.*-bios .*X-PciMmio64Mb,string=${2 ** 20} `),
    );
    expect(one).not.toContain(SWITCHES[0]);
    await passthrough.release(guest('a'));
    const all = commandFor(await passthrough.attach(guest('a'), BOARD));
    expect(all.match(/(?<=host=)[^,]+/g)).toEqual([...BOARD, ...SWITCHES]);
    expect(new Set(all.match(/pcie-root-port\S+/g).map((port) => /addr=[^,]+/.exec(port)[0])).size).toBe(10);
  });

  it.each([
    ['is not in gpus.cards', HGX_HOST, BOARD.slice(0, 2)],
    ['also holds 0000:07:00.0', { ...HGX_HOST, [at('07')]: { ...models.nic, group: 8 } }, BOARD],
  ])('says up front that a board cannot be given whole: %s', async (problem, devices, cards) => {
    const { passthrough, guest, pci, config } = await host(devices, { cards });
    expect(passthrough.inventory().boardProblem).toContain(problem);
    expect((await checkGpus(pci, config, true)).at(-1).detail).toContain(problem);
    await expect(passthrough.attach(guest('a'), cards)).rejects.toThrow(problem);
    expect(pci.writes).toEqual([]);
  });

  it.each(['fails', 'is killed'])('leaves nothing bound when the daemon %s at any step', async (how) => {
    for (let step = 0; step < 9; step++) {
      const { passthrough, pci, guest, before, reopen, dir } = await host(RTX_HOST, { cards: [at('41'), at('61')] });
      const reached = new Promise((resolve) => {
        pci.fails = () => {
          if (pci.writes.length < step) return false;
          pci.fails = () => false;
          resolve();
          return how === 'fails' || new Promise(() => {});
        };
      });
      const attaching = passthrough.attach(guest('a'), [at('41'), at('61')]);
      if (how === 'fails') await expect(attaching).rejects.toThrow('EIO');
      await reached;
      const next = await reopen();
      if (how !== 'fails')
        await (
          await Guests.open({ machine: { dir, passthrough: next, network: { release() {} } }, log: quietLog })
        ).stop();
      expect(pci.bindings()).toEqual(before);
      expect((await next.attach(guest('b'), [at('41')])).cards).toHaveLength(1);
    }
  });

  it('takes a card that fails its reset out of service, also for the next daemon', async () => {
    const { passthrough, pci, guest, reopen } = await host(HGX_HOST, { cards: BOARD });
    await passthrough.attach(guest('a'), [BOARD[0]]);
    pci.fails = (path) => path.endsWith('/reset');
    await passthrough.release(guest('a'));
    const next = await reopen();
    expect(next.inventory().gpus.map(({ problem }) => problem)).toEqual([
      expect.stringContaining('its reset failed'),
      ...Array(7).fill(undefined),
    ]);
    await expect(next.attach(guest('b'), [BOARD[0]])).rejects.toThrow('out of service');
  });

  it.each(['taken', 'given back'])(
    'leaves a card that hangs as it is %s, and goes on with the others',
    async (when) => {
      const { passthrough, pci, guest, reopen } = await host(RTX_HOST, { cards: [at('41'), at('61')] });
      const attach = () => passthrough.attach(guest('a'), [at('41'), at('61')]);
      if (when === 'given back') await attach();
      let hangs = 0;
      pci.fails = (path) => {
        if (!path.includes(at('61'))) return false;
        hangs++;
        throw new StuckDevice('environment', 'it hangs');
      };
      if (when === 'taken') await expect(attach()).rejects.toThrow('it hangs');
      await passthrough.release(guest('a'));
      expect([hangs, pci.driverOf(at('41'))]).toEqual([1, 'nouveau']);
      const next = await reopen();
      expect(next.inventory().gpus.map(({ problem }) => problem)).toEqual([
        undefined,
        expect.stringMatching(/reboots: it hangs/),
      ]);
      expect((await next.attach(guest('b'), [at('41')])).cards).toHaveLength(1);
    },
  );

  it('keeps in service a card that can only be reset with its bus', async () => {
    const { passthrough, pci, guest, before } = await host(RTX_HOST, { cards: [at('61')] });
    await passthrough.attach(guest('a'), [at('61')]);
    pci.fails = (path) => path.endsWith('/reset') && Promise.reject(new Error('dd: Inappropriate ioctl for device'));
    await passthrough.release(guest('a'));
    expect([passthrough.inventory().gpus[0].problem, pci.bindings()]).toEqual([undefined, before]);
  });

  it('attaches a MIG slice by the vendor route, leaving it bound to nvidia', async () => {
    const { passthrough, pci, guest, before } = await host(migHost(VENDOR_ROUTE), SLICED);
    const type = () => pci.read(`devices/${at('1b', 3)}/nvidia/current_vgpu_type`);
    expect(commandFor(await passthrough.attach(guest('a'), [at('1b', 3)]))).toMatch(
      /-uuid \S{36} .*vfio-pci,host=0000:1b:00.3/,
    );
    expect([type(), pci.bindings()]).toEqual(['1403', before]);
    await passthrough.release(guest('a'));
    expect(type()).toBe('0');
  });

  it('attaches a MIG slice as an mdev', async () => {
    const { passthrough, pci, guest } = await host(migHost(MDEV_ROUTE), SLICED);
    const [, uuid] = /-uuid .*sysfsdev=\S+\/bus\/mdev\/devices\/([\w-]+)/.exec(
      commandFor(await passthrough.attach(guest('a'), [at('1b', 2)])),
    );
    expect(pci.writes).toEqual([`devices/${at('1b', 2)}/mdev_supported_types/nvidia-1400/create`]);
    expect(pci.has(`devices/${at('1b', 2)}/${uuid}`)).toBe(true);
    await passthrough.release(guest('a'));
    expect(pci.has(`devices/${at('1b', 2)}/${uuid}`)).toBe(false);
  });
});
