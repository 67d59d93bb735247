import { randomUUID } from 'node:crypto';
import { Registry } from 'prom-client';
import { serveProxy } from '../../src/node-daemon/proxy.js';
import { Replicas } from '../../src/node-daemon/replicas.js';
import { View } from '../../src/raft-view/view.js';
import { hostCertificateName } from '../../src/resources/addressing.js';
import { createAuthority, createKey, issueCertificate, keyHashOf } from '../../src/runtime/certificates.js';
import { Notifier, pollUntil } from '../../src/runtime/waiting.js';
import { WarmCalls } from '../../src/serving/warm-calls.js';
import { quietLog } from './scope.js';
import { ServerGuests } from './serving-host.js';

export async function credentialFrom(authority, name) {
  const key = createKey();
  return { key, cert: await issueCertificate(authority, { name, altNames: [name], publicKey: key }) };
}

export async function warmKeys() {
  const agentsCa = await createAuthority('agents');
  const hostsCa = await createAuthority('hosts');
  return { agentsCa, hostsCa, tls: { ca: agentsCa.cert, ...(await credentialFrom(agentsCa, 'weft-a')) } };
}

/** Real gateways' warm paths and real hosts' proxies for one pool, around a view that the test fills. */
export function warmSite(scope, pki, { protocol = 'http', azs } = {}) {
  const view = new View();
  const pool = randomUUID();
  const version = randomUUID();
  const put = (table, id, row) => view.apply(view.revision + 1, [{ table, id, row, bytes: 0 }]);
  put('pools', pool, { current: { version, protocol, azs } });

  const gateway = (dc = 'a', { wait = '1m', waitingCalls = 2000, hostTimeout = '1m' } = {}) => {
    const config = { dc, hostTimeout, serving: { wait }, limits: { waitingCalls } };
    return scope.add(new WarmCalls({ view, pki, config, log: quietLog, metrics: new Registry() }));
  };

  /** On a host of its own. With `unready`, it is not waited for. */
  const replica = async (guest, { az = 'a', serve, unready, checkEveryMs, source, ...settings } = {}) => {
    const instance = randomUUID();
    const name = `host-${instance.slice(0, 8)}`;
    const tls = { ca: pki.tls.ca, ...(await credentialFrom(pki.hostsCa, hostCertificateName(name))) };
    tls.renewed = new Notifier();
    const guests = scope.add(Object.assign(new ServerGuests(() => guest), source));
    const endpoint = { address: guests.address, port: 7447 };
    const replicas = scope.add(new Replicas({ source: guests, log: quietLog, metrics: new Registry(), checkEveryMs }));
    const proxy = scope.add(await serveProxy(endpoint, tls, replicas));
    const serving = { version, concurrency: 1, path: '/own', timeoutMs: 60_000, drainMs: 60_000, ...settings };
    const launch = { volumes: [], serve: { pool, port: 80, protocol, healthTimeoutMs: 5000, ...serve } };
    const claim = { host: name, instance: { id: instance, stop: false, launch } };
    const assign = (remove) => guests.want({ assignments: [{ uid: name, instance: claim.instance, serving, remove }] });
    const health = () => guests.report()[0].state;
    assign(false);
    if (!unready && !(await pollUntil(() => health().ready, 30_000))) throw new Error('the replica is not healthy');
    const listHost = ({ port = endpoint.port, keyHash = keyHashOf(tls.cert) } = {}) =>
      put('hosts', name, {
        spec: { az },
        status: { address: endpoint.address, proxyPort: port },
        internal: { keyHash },
      });
    listHost();
    put('microvms', name, {
      spec: {},
      status: { phase: 'Running', ready: true },
      internal: { goal: 'run', claim, replica: { pool, serving } },
    });
    return {
      replicas,
      stop: proxy.stop,
      instance,
      endpoint,
      tls,
      guests,
      health,
      listHost,
      load: () => replicas.loads()[0],
      /** Tells the host alone. */
      drain: () => assign(true),
      unroute: () => put('microvms', name, undefined),
    };
  };

  const call = (more?) => ({
    id: randomUUID(),
    project: 'acme',
    pool,
    method: 'POST',
    path: '/',
    headers: [],
    ...more,
  });
  return { pool, version, put, gateway, replica, call };
}
