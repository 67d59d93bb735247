import { sessionMethod } from '../../src/rpc/contract.js';
import { dialRpc } from '../../src/rpc/transport.js';
import { createKey, publicKeyOf } from '../../src/runtime/certificates.js';
import { pollUntil } from '../../src/runtime/waiting.js';

export async function joinHost({ client, call }, name) {
  await client.hosts.put(name, { spec: { az: 'a' } });
  const { token } = await client.hosts.createJoinToken(name);
  const key = createKey();
  const { body } = await call('POST', `/hosts/${name}/join`, { token, body: { publicKey: publicKeyOf(key) } });
  return { key, cert: body.certificate };
}

/** A host that speaks the real gRPC and runs nothing. Unless `obedient` is turned off, it reports each wish as done. */
export function connectHost(scope, { address, config, ca }, credential, inventory = {}) {
  const rpc = dialRpc({ address, port: config.ports.node }, { ca, ...credential }, { name: `weft-a.${config.zone}` });
  const stream = rpc.makeBidiStreamRequest(
    sessionMethod.path,
    sessionMethod.requestSerialize,
    sessionMethod.responseDeserialize,
  );
  const heartbeat = setInterval(() => stream.write({}), 300);
  const host = {
    obedient: true,
    assignments: [],
    error: undefined,
    report: (guests) => stream.write({ report: { guests } }),
    obey() {
      host.obedient = true;
      const phaseOf = ({ instance, remove }) =>
        remove ? 'removed' : !instance || instance.stop ? 'stopped' : 'running';
      host.report(
        host.assignments.map((each) => ({
          uid: each.uid,
          instance: each.instance?.id,
          state: { phase: phaseOf(each) },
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
  stream.on('data', ({ desired }) => {
    if (!desired) return;
    host.assignments = desired.assignments;
    if (host.obedient) host.obey();
  });
  stream.write({
    report: { guests: [] },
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
