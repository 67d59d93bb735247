import { createServer } from 'node:http';
import { Registry } from 'prom-client';
import { Transport } from '../../src/client/transport.js';
import { startServing } from '../../src/node-daemon/serving.js';
import { Uplink } from '../../src/node-daemon/uplink.js';
import { defaultHostPorts } from '../../src/resources/config.js';
import { createKey, publicKeyOf } from '../../src/runtime/certificates.js';
import { listen } from '../../src/runtime/listen.js';
import { Teardown } from '../../src/runtime/teardown.js';
import { Notifier, pollUntil } from '../../src/runtime/waiting.js';
import { freshAddress, quietLog } from './scope.js';

/**
 * Stands in for a host's guests. For each replica, `boot({ instance, launch, serving, exit })` gives a request handler,
 * or a server (HTTP, HTTP/2 or TCP) that does not listen yet, or a promise of either. If it throws, the guest fails.
 */
export class ServerGuests {
  changed = new Notifier();
  assignments = [];
  /** By instance id, with those that have ended. */
  all = new Map();
  address = freshAddress();
  #gate;
  #stopped = false;

  constructor(private readonly boot) {}

  /** Those whose command runs, each with `instance`, `launch`, `server` and `exit(code)`. */
  get running() {
    return [...this.all.values()].filter(({ state }) => state.phase === 'running');
  }

  setGate(gate) {
    this.#gate = gate;
    gate.changed.listen(() => queueMicrotask(() => this.#reconcile()));
  }

  want({ assignments }) {
    this.assignments = assignments;
    this.#reconcile();
  }

  grant() {}

  held() {
    return { revision: 0, assignments: [] };
  }

  async beforeFirstCall() {}

  replicas() {
    return this.running.flatMap(({ instance, launch: { serve }, serving, reach, stopping }) =>
      serve ? [{ instance, serve, serving, reach, stopping, listening: true }] : [],
    );
  }

  report() {
    return this.assignments.map(({ uid, instance, remove }) => {
      const guest = [...this.all.values()].findLast((each) => each.uid === uid);
      const health = guest?.launch.serve && this.#gate.healthOf(guest.instance);
      if (guest?.state.phase === 'running')
        return { uid, instance: guest.instance, state: { ...guest.state, ...health } };
      if (remove) return { uid, instance: instance?.id, state: { phase: 'removed' } };
      return { uid, instance: instance?.id, state: this.all.get(instance?.id)?.state ?? { phase: 'stopped' } };
    });
  }

  async stop() {
    this.#stopped = true;
    await Promise.all([...this.all.values()].map((guest) => this.#end(guest, { phase: 'stopped' })));
  }

  #reconcile() {
    if (this.#stopped) return;
    for (const { uid, instance, remove, serving } of this.assignments)
      if (instance && !instance.stop && !remove && !this.all.has(instance.id)) this.#launch(uid, instance, serving);
    for (const guest of this.all.values()) {
      const wish = this.assignments.find(({ instance }) => instance?.id === guest.instance);
      guest.serving = wish?.serving ?? guest.serving;
      guest.stopping = !wish || wish.remove || wish.instance.stop;
      if (guest.stopping && this.#gate.mayStop(guest.instance)) this.#end(guest, { phase: 'stopped' });
    }
    this.changed.notify();
  }

  async #launch(uid, { id, launch }, serving) {
    const exit = (exitCode = 1) => this.#end(guest, { phase: 'exited', exitCode });
    const guest = { uid, instance: id, launch, serving, exit, state: { phase: 'booting' } };
    this.all.set(id, guest);
    try {
      const made = launch.serve ? await this.boot(guest) : createServer();
      guest.server = typeof made === 'function' ? createServer({ requestTimeout: 0 }, made) : made;
      guest.listener = await listen(guest.server, 'a guest', { address: this.address, port: 0 });
      guest.reach = { address: this.address, port: guest.server.address().port };
      if (guest.state.phase === 'booting') guest.state = { phase: 'running' };
      else await guest.listener.stop();
      this.#reconcile();
    } catch (error) {
      await this.#end(guest, { phase: 'failed', reason: error.message });
    }
  }

  async #end(guest, state) {
    if (!['booting', 'running'].includes(guest.state.phase)) return;
    guest.state = state;
    const closed = guest.listener?.stop();
    this.changed.notify();
    await closed;
  }
}

/**
 * A host with the real uplink, proxy and worker, whose guests are servers in this process: see `ServerGuests`.
 * `appliance` needs `client`, `call`, `ca` and `origin`. `stop()` is a crash: nothing drains.
 */
export async function addServingHost(scope, appliance, name, boot, options = {}) {
  const { client, call, ca, origin } = appliance;
  const { az = 'a', labels, servers = [origin], checkEveryMs } = options;
  await client.hosts.put(name, { spec: { az }, labels });
  const { token } = await client.hosts.createJoinToken(name);
  const key = createKey();
  const { body } = await call('POST', `/hosts/${name}/join`, {
    token,
    body: { publicKey: publicKeyOf(key) },
  });
  const tls = { ca, key, cert: body.certificate };

  const own = scope.add(new Teardown());
  const log = quietLog.child({ host: name });
  const transport = new Transport({ servers, ca }, { withoutSni: true });
  own.defer(() => transport.close());
  const guests = own.add(new ServerGuests(boot));
  const { address } = guests;
  const metrics = new Registry();
  const endpoint = { address, port: defaultHostPorts.proxy };
  const { replicas } = own.add(
    await startServing({ source: guests, endpoint, tls, transport, log, metrics, checkEveryMs }),
  );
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
    version: 'test',
    startedAt: new Date().toISOString(),
    ...options.inventory,
  };
  const uplink = new Uplink({
    transport,
    tls,
    inventory: () => inventory,
    appliance: () => undefined,
    guests,
    replicas,
    log,
    signal: own.signal,
    onAppliances: () => {},
    onRefused: async () => {},
  });
  own.defer(() => uplink.done);
  const ready = async () => (await client.hosts.get(name)).status.phase === 'Ready';
  if (!(await pollUntil(ready, 30_000))) throw new Error(`${name} did not become ready`);
  return { name, address, tls, guests, replicas, metrics, stop: () => own.stop() };
}
