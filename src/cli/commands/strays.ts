import { listSome } from '../../resources/errors.js';
import type { StrayGuest } from '../../resources/messages.js';
import { type Globals, openContext } from '../context.js';
import { print, printTable } from '../output.js';
import { tell } from '../terminal.js';

export async function listStrays(options: Globals, name: string | undefined): Promise<void> {
  const { client } = await openContext(options);
  const hosts = name === undefined ? (await client.hosts.list()).items : [await client.hosts.get(name)];
  const silent = hosts.filter(({ status }) => status.phase === 'Unknown').map((host) => host.name);
  if (silent.length > 0) tell(`warning: these hosts do not report, and may have more: ${listSome(silent)}`);
  const items: (StrayGuest & { host: string })[] = [];
  for (const { name: host } of hosts)
    items.push(...(await client.hosts.strays(host)).map((stray) => ({ host, ...stray })));
  print(options.output, { items }, () => {
    if (items.length === 0) return tell('There are no strays.');
    printTable(
      items.map((stray) => ({
        HOST: stray.host,
        ID: stray.id,
        PROJECT: stray.project,
        NAME: stray.name,
        STATE: stray.running ? 'Running' : 'Stopped',
        VCPU: stray.vcpu,
        RAM: stray.ram,
        SCRATCH: stray.scratch,
        GPUS: stray.gpus.join(', '),
        PORTS: stray.ports.join(', '),
        VOLUMES: stray.volumes.join(', '),
      })),
    );
  });
}

export async function discardStray(options: Globals, name: string, id: string): Promise<void> {
  await (await openContext(options)).client.hosts.discardStray(name, id);
  tell(`Discarded ${id}. What it holds is free once ${name} has removed it.`);
  print(options.output, { discarded: id }, () => {});
}
