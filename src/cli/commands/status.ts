import { codeOf } from '../../resources/errors.js';
import { hostKind } from '../../resources/host.js';
import { type Globals, openContext } from '../context.js';
import { print, printTable, rowOf } from '../output.js';
import { tell } from '../terminal.js';

const MOST_HOSTS_SHOWN = 12;

export async function status(options: Globals): Promise<void> {
  const { client } = await openContext(options);
  const cluster = await client.cluster();
  // Only admins see hosts.
  const hosts = await client.hosts.list().then(
    ({ items }) => items,
    (error) => (codeOf(error) === 'forbidden' ? undefined : Promise.reject(error)),
  );
  print(options.output, { ...cluster, hosts }, () => {
    const rows = cluster.members.map(({ name, address, healthy, lag }) => {
      const own = hosts?.filter(({ spec }) => spec.az === name);
      return {
        DC: name,
        ADDRESS: address,
        STATE: healthy ? 'healthy' : lag === undefined ? 'unreachable' : 'no quorum',
        ROLE: name === cluster.leader ? 'leader' : healthy ? 'follower' : '-',
        LAG: lag,
        RELEASE: own?.find(({ status }) => status.appliance?.dc === name && status.phase === 'Ready')?.status.appliance
          ?.release,
        HOSTS: own && `${own.filter((host) => host.status.phase === 'Ready').length}/${own.length} ready`,
      };
    });
    printTable(rows);
    // Among many, only those that need a look.
    const shown =
      hosts?.filter(
        ({ spec, status }) => hosts.length <= MOST_HOSTS_SHOWN || spec.cordoned || status.phase !== 'Ready',
      ) ?? [];
    if (shown.length > 0) console.log();
    if (shown.length > 0) printTable(shown.map((host) => rowOf(hostKind, host)));
    if (cluster.leader === null)
      tell(`\nDC ${cluster.answeredBy}, which answered, knows of no leader: writes are refused.`);
  });
}
