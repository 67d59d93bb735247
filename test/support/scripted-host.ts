import { expect } from 'vitest';
import { sessionMethod } from '../../src/rpc/contract.js';
import { dialRpc } from '../../src/rpc/transport.js';
import { createKey, publicKeyOf } from '../../src/runtime/certificates.js';
import { pollUntil } from '../../src/runtime/waiting.js';
import { startAppliance } from './appliance.js';
import { testScope } from './scope.js';

export async function joinHost({ client, call }, name, record = {}) {
  await client.hosts.put(name, { spec: { az: 'a' }, ...record });
  const { token } = await client.hosts.createJoinToken(name);
  const key = createKey();
  const { body } = await call('POST', `/hosts/${name}/join`, {
    token,
    body: { publicKey: publicKeyOf(key) },
  });
  return { key, cert: body.certificate };
}

/**
 * A host that speaks the real gRPC and runs nothing. Unless `obedient` is turned off, it reports each wish as done.
 * `first` goes into its first message.
 */
export function connectHost(scope, { address, config, ca, dc = 'a' }, credential, inventory = {}, first = {}) {
  const rpc = dialRpc(
    { address, port: config.ports.node },
    { ca, ...credential },
    { name: `weft-${dc}.${config.zone}` },
  );
  const stream = rpc.makeBidiStreamRequest(
    sessionMethod.path,
    sessionMethod.requestSerialize,
    sessionMethod.responseDeserialize,
  );
  const heartbeat = setInterval(() => host.beating && host.beat(), 300);
  const host = {
    obedient: true,
    beating: true,
    guestState: { phase: 'running' },
    /** When the latest granted heartbeat of each instance was sent. */
    granted: {},
    assignments: [],
    error: undefined,
    /** Of the latest desired state. */
    revision: 0,
    /** How many of its messages were answered. */
    answers: 0,
    snapshots: [],
    /** The sets of weights that it says it has. */
    weights: [],
    /** The state of an instance that is to run. */
    stateOf: (_assignment) => host.guestState,
    /** Whether an instance that is to stop goes on running. */
    holds: (_assignment) => false,
    loadOf: (_assignment) => undefined,
    loads: () =>
      host.assignments.flatMap((each) => {
        const load = each.instance && host.loadOf(each);
        return load ? [{ instance: each.instance.id, inFlight: 0, stored: 0, idleMs: 0, ...load }] : [];
      }),
    beat: () => stream.write({ sentAtMs: Math.floor(performance.now()), loads: host.loads() }),
    report: (guests) => stream.write({ report: { guests, weights: host.weights }, loads: host.loads() }),
    obey() {
      host.obedient = true;
      const stateOf = (each) => {
        const { instance, remove } = each;
        if (instance && (!(remove || instance.stop) || host.holds(each))) return host.stateOf(each);
        return { phase: remove ? 'removed' : 'stopped' };
      };
      host.report(
        host.assignments.map((each) => ({
          uid: each.uid,
          instance: each.instance?.id,
          state: stateOf(each),
        })),
      );
    },
    stop() {
      clearInterval(heartbeat);
      stream.cancel();
      rpc.close();
    },
  };
  stream.on('error', (error) => {
    host.error = error;
    clearInterval(heartbeat);
  });
  stream.on('data', ({ desired, grant }) => {
    for (const id of grant?.instances ?? []) host.granted[id] = Math.max(host.granted[id] ?? 0, grant.sentAtMs);
    if (grant) host.answers++;
    if (!desired) return;
    host.assignments = desired.assignments;
    host.revision = desired.revision;
    host.snapshots = desired.snapshots;
    if (host.obedient) host.obey();
  });
  stream.write({
    report: { guests: [] },
    held: { revision: 0, assignments: [] },
    ...first,
    inventory: {
      address,
      servicePort: 7446,
      proxyPort: 7447,
      hypervisor: 'qemu-tcg',
      vcpu: 64,
      ram: '64Gi',
      scratch: '1Ti',
      weightCache: '1Ti',
      publishedPorts: { from: 20000, to: 29999 },
      version: 'test',
      release: '1.0.0',
      startedAt: new Date().toISOString(),
      ...inventory,
    },
  });
  return scope.add(host);
}

export async function addHost(scope, appliance, name, inventory?, record?) {
  const credential = await joinHost(appliance, name, record);
  const host = connectHost(scope, appliance, credential, inventory);
  const ready = async () => (await appliance.client.hosts.get(name)).status.phase === 'Ready';
  if (!(await pollUntil(ready, 30_000))) throw host.error ?? new Error('the host did not become ready');
  return Object.assign(host, { credential });
}

/** An appliance with the scripted `host-a`, for the current test. */
export async function withOneHost(inventory?, settings?) {
  const scope = testScope();
  const appliance = await startAppliance(scope, settings);
  const host = await addHost(scope, appliance, 'host-a', inventory);
  const microvms = appliance.client.microvms('acme');
  const put = (name, spec?, labels?) =>
    microvms.put(name, { spec: { image: 'busybox', flavor: 'tiny', ...spec }, labels });
  const statusOf = async (name) => (await microvms.get(name)).status;
  const reaches = async (name, phase) => {
    await expect.poll(async () => (await statusOf(name)).phase).toBe(phase);
    return statusOf(name);
  };
  return { scope, appliance, host, microvms, put, statusOf, reaches, ...appliance };
}
