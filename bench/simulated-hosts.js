// Hosts that join with a token and speak the real gRPC. They run nothing, and report every guest as running, or as booting.
import { setImmediate } from 'node:timers/promises';
import { Transport } from '../dist/client/transport.js';
import { sessionMethod } from '../dist/rpc/contract.js';
import { dialRpc } from '../dist/rpc/transport.js';
import { createKey, publicKeyOf } from '../dist/runtime/certificates.js';
import { pause } from '../dist/runtime/waiting.js';

const HEARTBEAT_MS = 1000;
/** After this a real host gives up, and calls again. */
const SILENCE_MS = 3000;
const JOINING_AT_ONCE = 16;
const now = () => Math.round(performance.now());

class SimulatedHost {
  /** The latest desired state. */
  desired = { revision: 0, assignments: [] };
  /** Whether the open session has brought one. */
  served = false;
  /** How many of its sessions have ended, or were given up. */
  dropped = 0;
  #longestUnrenewedMs = 0;
  #grantedAt = 0;
  #close;
  #report;
  /** While set, only these instances are past their boot. */
  #booted;

  constructor(name, address, tls, sizes) {
    this.name = name;
    this.address = address;
    this.tls = tls;
    this.inventory = {
      address,
      servicePort: 7446,
      hypervisor: 'qemu-kvm',
      version: 'bench',
      startedAt: new Date().toISOString(),
      ram: '1Ti',
      scratch: '1Ti',
      publishedPorts: { from: 20000, to: 29999 },
      ...sizes,
    };
  }

  /** Keeps a session with that DC open until `disconnect`. */
  connect(dc = { name: 'a', address: this.address }) {
    const rpc = dialRpc({ address: dc.address, port: 7444 }, this.tls, { name: `weft-${dc.name}.weft.internal` });
    const { path, requestSerialize, responseDeserialize } = sessionMethod;
    const call = rpc.makeBidiStreamRequest(path, requestSerialize, responseDeserialize);
    const report = (held) => {
      const guests = this.desired.assignments.map(({ uid, instance }) => ({
        uid,
        instance: instance?.id,
        state: { phase: this.#booted?.has(instance?.id) === false ? 'booting' : 'running' },
      }));
      call.write({ sentAtMs: now(), report: { guests }, inventory: this.inventory, held });
    };
    this.#report = report;
    const heartbeat = setInterval(() => call.write({ sentAtMs: now() }), HEARTBEAT_MS);
    let open = true;
    const again = () => {
      if (!open) return;
      this.disconnect();
      this.dropped++;
      const timer = setTimeout(() => this.connect(dc), 50 + 100 * Math.random());
      this.#close = () => clearTimeout(timer);
    };
    const silence = setTimeout(again, SILENCE_MS);
    this.#close = () => {
      open = false;
      clearInterval(heartbeat);
      clearTimeout(silence);
      call.cancel();
      rpc.close();
    };
    call.on('error', again).on('data', ({ desired, grant }) => {
      if (!open) return;
      silence.refresh();
      if (grant) this.#noteGrant(grant);
      if (!desired) return;
      const isNews = desired.assignments.length !== this.desired.assignments.length || this.served;
      this.desired = desired;
      this.served = true;
      if (isNews) report();
    });
    report(this.desired);
  }

  /** New guests boot until `finishBoots`. */
  holdBoots() {
    this.#booted = new Set(this.desired.assignments.map(({ instance }) => instance?.id));
  }

  finishBoots() {
    const isNews = this.#booted.size !== this.desired.assignments.length;
    this.#booted = undefined;
    if (isNews) this.#report();
  }

  disconnect() {
    this.#close?.();
    this.#close = undefined;
    this.served = false;
  }

  /** Since this was last asked: the longest that a lease went without renewal, from the send of the heartbeat before. */
  takeLongestUnrenewedMs() {
    const longest = Math.max(this.#longestUnrenewedMs, now() - this.#grantedAt);
    this.#longestUnrenewedMs = 0;
    return longest;
  }

  #noteGrant({ sentAtMs, instances }) {
    if (instances.length === 0 && this.desired.assignments.some(({ instance }) => instance?.leaseMs)) return;
    this.#longestUnrenewedMs = Math.max(this.#longestUnrenewedMs, now() - this.#grantedAt);
    this.#grantedAt = sentAtMs;
  }
}

/** As fast as this one process can, while it goes on with the heartbeats of those that are in. At most `atOnce` wait to be served. */
export async function connectAll(hosts, { dc, atOnce = hosts.length } = {}) {
  for (const [index, host] of hosts.entries()) {
    while (index - hosts.filter(({ served }) => served).length >= atOnce) await pause(20);
    host.dropped = 0;
    host.connect(dc);
    await setImmediate();
  }
}

/** Adds to `hosts` until they are `count`. `client` is an admin's, and `sizesOf(n)` gives the nth's `vcpu` and any `gpus`. */
export async function growHosts(teardown, { name: dc = 'a', address, ca, client }, hosts, count, sizesOf) {
  const join = async (number) => {
    const name = `host-${number}`;
    await client.hosts.put(name, { spec: { az: 'a' } });
    const key = createKey();
    const door = new Transport({
      servers: [`https://${address}:7443`],
      ca,
      ...(await client.hosts.createJoinToken(name)),
    });
    const { certificate: cert } = await door
      .json({ method: 'POST', path: `/api/v1/hosts/${name}/join`, body: { publicKey: publicKeyOf(key) } })
      .finally(() => door.close());
    const host = new SimulatedHost(name, address, { ca, key, cert }, sizesOf(number));
    teardown.defer(() => host.disconnect());
    host.connect({ name: dc, address });
    hosts.push(host);
  };
  let next = hosts.length;
  const joinInTurn = async () => {
    while (next < count) await join(next++);
  };
  await Promise.all(Array.from({ length: JOINING_AT_ONCE }, joinInTurn));
}
