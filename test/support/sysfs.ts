import { mkdirSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { Pci } from '../../src/vmm/pci.js';

const GiB = 2n ** 30n;

export const models = {
  h200: { id: '10de:2335', class: '0302', driver: 'nvidia', bars: [16n << 20n, 256n * GiB, 32n << 20n] },
  rtx: { id: '10de:26b1', class: '0300', driver: 'nouveau', bars: [16n << 20n, 256n << 20n] },
  audio: { id: '10de:22ba', class: '0403', driver: 'snd_hda_intel', bars: [16n << 10n] },
  nvSwitch: { id: '10de:22a3', class: '0680', bars: [32n << 20n] },
  bridge: { id: '8086:347a', class: '0604', driver: 'pcieport', bars: [] },
  nic: { id: '8086:1572', class: '0200', driver: 'i40e', bars: [] },
};

/** A sysfs tree in a folder, whose writes do what the kernel's do. `fails` makes the kernel refuse one. */
export class TreePci extends Pci {
  writes = [];
  fails = (_path) => false;

  constructor(root, devices) {
    super(root);
    this.put('drivers/vfio-pci/bind', '');
    for (const [address, { id, class: kind, driver, bars, group, numa = 0, files = {}, links = {} }] of Object.entries(
      devices,
    )) {
      const hex = (value) => `0x${value.toString(16).padStart(16, '0')}`;
      const resource = bars.map((bytes) => [bytes, 2n * bytes - 1n, 0x14220cn].map(hex).join(' ')).join('\n');
      const [vendor, device] = id.split(':').map((part) => `0x${part}`);
      const own = {
        vendor,
        device,
        class: `0x${kind}00`,
        numa_node: numa,
        resource,
        reset: '',
        driver_override: '(null)',
        ...files,
      };
      for (const [name, text] of Object.entries(own)) this.put(`devices/${address}/${name}`, text);
      for (const [name, target] of Object.entries(links))
        symlinkSync(`../${target}`, this.pathOf(`devices/${address}/${name}`));
      if (driver) this.bind(address, driver);
      if (group === undefined) continue;
      mkdirSync(join(root, `kernel/iommu_groups/${group}/devices/${address}`), { recursive: true });
      symlinkSync(join(root, `kernel/iommu_groups/${group}`), this.pathOf(`devices/${address}/iommu_group`));
    }
  }

  put(path, text) {
    mkdirSync(dirname(this.pathOf(path)), { recursive: true });
    writeFileSync(this.pathOf(path), `${text}\n`);
  }

  bind(address, driver) {
    this.put(`drivers/${driver}/bind`, '');
    symlinkSync(this.pathOf(`drivers/${driver}`), this.pathOf(`devices/${address}/driver`));
  }

  async write(path, text) {
    if (await this.fails(path)) throw new Error(`EIO on ${path}`);
    this.writes.push(path);
    const [, name, ...rest] = path.split('/');
    const file = rest.at(-1);
    if (file === 'unbind') rmSync(this.pathOf(`devices/${name}/driver`));
    else if (
      file === 'bind' &&
      this.read(`devices/${text}/driver_override`) !== (name === 'vfio-pci' ? name : '(null)')
    )
      throw new Error('ENODEV');
    else if (file === 'bind') this.bind(text, name);
    else if (file === 'create') this.put(`devices/${name}/${text}/remove`, '');
    else if (file === 'remove') rmSync(dirname(this.pathOf(path)), { recursive: true });
    else this.put(path, text.trim() || '(null)');
  }

  /** All that a passthrough may change. */
  bindings() {
    return this.list('devices').map(
      (address) => `${address} ${this.driverOf(address)} ${this.read(`devices/${address}/driver_override`)}`,
    );
  }
}
