import type { WeftClient } from '../client/weft-client.js';
import { codeOf } from '../resources/errors.js';
import { writeAtomic } from '../runtime/files.js';
import { type DevDc, joinTokenFile } from './layout.js';

/** Creates what a dev cluster starts with, leaving what exists as it is, and gives each host a join token. */
export async function seedCluster(client: WeftClient, dcs: readonly DevDc[], signal: AbortSignal): Promise<void> {
  const options = { createOnly: true, signal };
  const creations = [
    client.projects.put('default', { spec: {} }, options),
    client.flavors.put('tiny', { spec: { vcpu: 1, ram: '128Mi' } }, options),
    client.flavors.put('small', { spec: { vcpu: 1, ram: '1Gi' } }, options),
    ...dcs.map(({ host, name }) => client.hosts.put(host, { spec: { az: name, rack: 'r1' } }, options)),
  ];
  await Promise.all(
    creations.map((creation) =>
      creation.catch((error) => codeOf(error) === 'precondition_failed' || Promise.reject(error)),
    ),
  );
  for (const dc of dcs)
    await writeAtomic(joinTokenFile(dc), `${(await client.hosts.createJoinToken(dc.host, { signal })).token}\n`);
}
