// The gauges that describe the cluster, as one agent sees it.

import { freemem } from 'node:os';
import { Gauge, type Registry } from 'prom-client';
import { occupancyOf } from '../control/host-map.js';
import type { Peers } from '../gateway/peers.js';
import type { Office } from '../raft-view/office.js';
import type { View } from '../raft-view/view.js';
import type { AgentConfig } from '../resources/config.js';
import { parseSize } from '../resources/quantity.js';
import { expiryOf } from '../runtime/certificates.js';
import { census, gauge } from '../runtime/metrics.js';
import type { MutualTls } from '../runtime/pki.js';

/** A task queues by design, so its microVM does not count. */
function longestWaitSeconds(view: View): number {
  const now = Date.now();
  const since = view
    .find('microvms', 'phase', 'Pending')
    .filter(({ row }) => row.internal.owner?.kind !== 'Task')
    .reduce((oldest, { row }) => Math.min(oldest, row.internal.waiting?.since ?? now), now);
  return (now - since) / 1000;
}

function countGpus(metrics: Registry, view: View): void {
  const gpus: Gauge = new Gauge({
    name: 'weft_gpus',
    help: 'GPUs and MIG slices, by type and state',
    labelNames: ['type', 'state'],
    registers: [metrics],
    collect: () => {
      gpus.reset();
      for (const { row } of view.all('hosts'))
        for (const { type, state } of row.status.gpus?.length ? occupancyOf(view, row).gpus : [])
          gpus.inc({ type, state });
    },
  });
}

export function describeState(
  metrics: Registry,
  {
    config,
    view,
    office,
    peers,
    tls,
  }: { config: AgentConfig; view: View; office: Office; peers: Peers; tls: MutualTls },
): void {
  const healthy = (): number => config.dcs.filter(({ name }) => peers.isHealthy(name)).length;
  const gauges: [name: string, help: string, read: () => number][] = [
    ['weft_leader', '1 while this agent takes the writes', () => (office.term ? 1 : 0)],
    ['weft_appliances', 'How many the cluster has', () => config.dcs.length],
    ['weft_healthy_appliances', 'As this agent sees them', healthy],
    ['weft_view_age_seconds', 'Time since a quorum confirmed the view', () => view.ageMs / 1000],
    ['weft_view_revision', 'The revision of the view', () => view.revision],
    ['weft_store_bytes', 'What counts against etcd.quota', () => view.bytes],
    ['weft_store_limit_bytes', 'The setting etcd.quota', () => parseSize(config.etcd.quota)],
    ['weft_placement_wait_seconds', 'The longest that a microVM has waited for room', () => longestWaitSeconds(view)],
    ['weft_memory_available_bytes', 'What the machine could still give, caches included', freemem],
    ['weft_certificate_expiry_timestamp_seconds', "When the agent's certificate ends", () => expiryOf(tls.cert) / 1000],
  ];
  for (const [name, help, read] of gauges) gauge(metrics, name, help, read);
  census(metrics, 'weft_microvms', 'MicroVMs by phase', 'phase', () => view.counts('microvms', 'phase'));
  const kinds = { functions: 'Functions', tasks: 'Tasks', models: 'Models', hosts: 'Hosts' };
  for (const table of ['functions', 'tasks', 'models', 'hosts'] as const)
    census(metrics, `weft_${table}`, `${kinds[table]} by phase`, 'phase', () =>
      view.all(table).map(({ row }) => [row.status.phase, 1]),
    );
  countGpus(metrics, view);
}
