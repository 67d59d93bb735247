// The three appliances of a site, and what the suites that run them ask and do again and again.
import { afterEach, beforeAll, expect } from 'vitest';
import { pause } from '../../src/runtime/waiting.js';
import { builtImage } from '../support/image.js';
import { adminClient, DCS, prepareSite } from './site.js';

export const SLOWLY = { timeout: 600_000, interval: 1000 };

/** Has `image` and `site` before the first test, and `client` and `token` after `found`. */
export function deployedCluster(scope) {
  const acknowledged = [];
  const cluster = { found, whole, qemus, keepWriting, moreWrites, expectEveryWrite };

  beforeAll(async () => {
    cluster.image = await builtImage();
    cluster.site = await prepareSite(scope, cluster.image);
  }, 600_000);

  afterEach(async ({ task }) => {
    if (task.result?.state !== 'fail') return;
    for (const [dc, { dir, daemon }] of Object.entries(cluster.site.hosts)) {
      const { stdout } = await cluster.site.user.weft('appliance', 'logs', '--dir', dir, '--tail', '25');
      console.error(`host ${dc}:\n${daemon?.stderr.slice(-3000)}\nappliance ${dc}:\n${stdout}`);
    }
  });

  async function found() {
    const { user, hosts, addresses } = cluster.site;
    expect(await user.weft('cluster', 'init', '-f', 'cluster.yaml', '--out', 'prod')).toMatchObject({ code: 0 });
    for (const host of Object.values(hosts)) host.start();
    Object.assign(cluster, await adminClient(scope, user, { dnsServers: addresses, timeoutMs: 60_000 }));
    await whole();
  }

  function qemus() {
    return DCS.map((dc) => cluster.site.hosts[dc].qemu()?.pid);
  }

  /** Every appliance is healthy, and its host has said so. */
  async function whole() {
    const state = async () => {
      const { members, leader } = await cluster.client.cluster();
      const { items } = await cluster.client.microvms('weft-system').list();
      return [
        leader !== null,
        ...members.map(({ healthy }) => healthy),
        ...items.map(({ status }) => status.ready && status.phase === 'Running'),
      ];
    };
    await expect.poll(() => state().catch(String), SLOWLY).toEqual(Array(7).fill(true));
  }

  /** Writes one after another until stopped, and gives the errors that it met. */
  function keepWriting() {
    const failures = [];
    let going = true;
    const done = (async () => {
      while (going) {
        const name = `f${acknowledged.length}-${failures.length}`;
        await cluster.client.flavors.put(name, { spec: { vcpu: 1, ram: '128Mi' } }).then(
          () => acknowledged.push(name),
          (error) => failures.push(String(error)),
        );
        await pause(500);
      }
    })();
    const stop = async () => {
      going = false;
      await done;
      return failures;
    };
    scope.defer(stop);
    return stop;
  }

  async function moreWrites(count) {
    const wanted = acknowledged.length + count;
    await expect.poll(() => acknowledged.length, SLOWLY).toBeGreaterThanOrEqual(wanted);
  }

  async function expectEveryWrite() {
    const { items } = await cluster.client.flavors.list({ linearizable: true });
    expect(items.map(({ name }) => name)).toEqual(expect.arrayContaining(acknowledged));
  }

  return cluster;
}
