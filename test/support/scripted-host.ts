import { expect } from 'vitest';
import { sessionMethod } from '../../src/rpc/contract.js';
import { dialRpc } from '../../src/rpc/transport.js';
import { createKey, publicKeyOf } from '../../src/runtime/certificates.js';
import { pollUntil } from '../../src/runtime/waiting.js';
import { startAppliance } from './appliance.js';
import { testScope } from './scope.js';

export async function joinHost({ client, call }, name, claims = { renews: true }) {
  await client.hosts.put(name, { spec: { az: 'a' } });
  const { token } = await client.hosts.createJoinToken(name);
  const key = createKey();
  const { body } = await call('POST', `/hosts/${name}/join`, {
    token,
    body: { publicKey: publicKeyOf(key), ...claims },
  });
  return { key, cert: body.certificate };
}

/**
 * A host that speaks the real gRPC and runs nothing. Unless `obedient` is turned off, it reports each wish as done.
 * `first` goes into its first message: with `held: undefined` it is of the release before.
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
  const heartbeat = setInterval(() => host.beating && stream.write({ sentAtMs: Math.floor(performance.now()) }), 300);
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
    report: (guests) => stream.write({ report: { guests } }),
    obey() {
      host.obedient = true;
      const stateOf = ({ instance, remove }) =>
        remove ? { phase: 'removed' } : !instance || instance.stop ? { phase: 'stopped' } : host.guestState;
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
    if (host.obedient) host.obey();
  });
  stream.write({
    report: { guests: [] },
    held: { revision: 0, assignments: [] },
    ...first,
    inventory: {
      address,
      servicePort: 7446,
      hypervisor: 'qemu-tcg',
      vcpu: 64,
      ram: '64Gi',
      scratch: '1Ti',
      publishedPorts: { from: 20000, to: 29999 },
      version: 'test',
      startedAt: new Date().toISOString(),
      ...inventory,
    },
  });
  return scope.add(host);
}

export async function addHost(scope, appliance, name, inventory?) {
  const credential = await joinHost(appliance, name);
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
