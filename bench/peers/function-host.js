// A host with the real uplink and proxy, whose guests are all one server in this process. It takes the path of a JSON file.
import { readFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { pino } from 'pino';
import { Registry } from 'prom-client';
import { Transport } from '../../dist/client/transport.js';
import { startServing } from '../../dist/node-daemon/serving.js';
import { Uplink } from '../../dist/node-daemon/uplink.js';
import { defaultHostPorts } from '../../dist/resources/config.js';
import { listen } from '../../dist/runtime/listen.js';
import { Notifier } from '../../dist/runtime/waiting.js';

const { address, origin, tls, answer } = JSON.parse(readFileSync(process.argv[2], 'utf8'));
const reach = { address, port: 8080 };
const headers = { 'content-type': 'application/json', 'content-length': Buffer.byteLength(answer) };
const guest = createServer((request, response) =>
  request.resume().on('end', () => response.writeHead(200, headers).end(answer)),
);
await listen(guest, 'the guest', reach);

const runs = ({ instance, remove }) => instance && !instance.stop && !remove;
const guests = {
  changed: new Notifier(),
  assignments: [],
  setGate(gate) {
    this.gate = gate;
    gate.changed.listen(() => queueMicrotask(() => this.changed.notify()));
  },
  want({ assignments }) {
    this.assignments = assignments;
    this.changed.notify();
  },
  grant() {},
  held: () => ({ revision: 0, assignments: [] }),
  async beforeFirstCall() {},
  replicas() {
    return this.assignments
      .filter(runs)
      .map(({ instance: { id, launch }, serving }) => ({ instance: id, serve: launch.serve, serving, reach }))
      .map((replica) => ({ ...replica, stopping: false, listening: true }));
  },
  report() {
    return this.assignments.map((each) => ({
      uid: each.uid,
      instance: each.instance?.id,
      state: runs(each)
        ? { phase: 'running', ...this.gate.healthOf(each.instance.id) }
        : { phase: each.remove ? 'removed' : 'stopped' },
    }));
  },
};

const log = pino({ level: 'warn' });
const transport = new Transport({ servers: [origin], ca: tls.ca }, { withoutSni: true });
const endpoint = { address, port: defaultHostPorts.proxy };
const { replicas } = await startServing({ source: guests, endpoint, tls, transport, log, metrics: new Registry() });
const inventory = {
  address,
  servicePort: defaultHostPorts.service,
  proxyPort: endpoint.port,
  hypervisor: 'qemu-tcg',
  vcpu: 64,
  ram: '64Gi',
  scratch: '1Ti',
  weightCache: '1Ti',
  publishedPorts: { from: 20000, to: 29999 },
  version: 'bench',
  startedAt: new Date().toISOString(),
};
process.once('SIGTERM', () => process.exit());
await new Uplink({
  transport,
  tls,
  inventory: () => inventory,
  appliance: () => undefined,
  guests,
  replicas,
  log,
  signal: new AbortController().signal,
  onAppliances: () => {},
  onRefused: async () => {},
}).done;
