// guests-host.js DIR user|bridge: a host's guests with no cluster, driven over IPC. Secrets are read from DIR/secret.
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { pino } from 'pino';
import { Guests } from '../../dist/node-daemon/guests.js';
import { confinementConfigSchema, networkConfigSchema } from '../../dist/resources/isolation.js';
import { hostTools, provide } from '../../dist/toolchain/tools.js';
import { chooseAccelerator } from '../../dist/vmm/accelerator.js';
import { prepareBootFiles } from '../../dist/vmm/boot-files.js';
import { BridgeNetwork } from '../../dist/vmm/bridge-network.js';
import { Confinement } from '../../dist/vmm/confinement.js';
import { userNetwork } from '../../dist/vmm/user-network.js';

const [dir, mode] = process.argv.slice(2);
const log = pino();
const tools = await provide(hostTools);
const accelerator = await chooseAccelerator('auto', tools);
const address = mode === 'user' ? '127.0.0.1' : '10.99.0.2';
const machine = {
  tools,
  accelerator,
  address,
  dir,
  boot: await prepareBootFiles(join(dir, 'boot'), tools),
  passthrough: { release: async () => {} },
  confinement: await Confinement.open({
    nodeDir: dir,
    config: confinementConfigSchema.parse({}),
    tools,
    accelerator,
    log,
  }),
  network:
    mode === 'user'
      ? userNetwork(address)
      : await BridgeNetwork.open({ nodeDir: dir, host: 'lab', address, config: networkConfigSchema.parse({}), tools }),
};
const supplies = async () => ({ secrets: [await readFile(join(dir, 'secret'), 'utf8')] });
const sources = { builtIn: machine.boot.images, supplier: { supplies } };
const guests = await Guests.open({ machine, sources, bootTimeoutMs: 120_000, log });

const phases = new Set();
guests.changed.listen(() => {
  for (const { state } of guests.report()) phases.add(state.phase);
});

const calls = {
  want: (desired) => guests.want(desired),
  report: () => guests.report(),
  phases: () => [...phases],
  listens: (id) => guests.find(id, id)?.link.state?.say === 'ready',
  beforeFirstCall: (instance) => guests.beforeFirstCall(instance),
  async get(instance, path) {
    const { address, port } = guests.replicas().find((each) => each.instance === instance).reach;
    const options = { headers: { connection: 'close' }, signal: AbortSignal.timeout(30_000) };
    return (await fetch(`http://${address}:${port}${path}`, options)).text();
  },
  async sh(id, script) {
    const request = { exec: { command: ['sh', '-c', script] } };
    let text = '';
    for await (const { stdout, stderr } of await guests
      .find(id, id)
      .openSession(request, [], AbortSignal.timeout(60_000)))
      text += stdout ?? stderr ?? '';
    return text.trim();
  },
};
process.on('disconnect', () => process.exit());
process.on('message', async ({ id, name, args }) => {
  try {
    process.send({ id, result: await calls[name](...args) });
  } catch (error) {
    process.send({ id, error: error.message });
  }
});
process.send({ id: 0 });
