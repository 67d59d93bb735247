import { defaultHostPorts, defaultPorts } from '../resources/config.js';
import type { Endpoint } from '../runtime/listen.js';
import { DEV_DNS_PORT, DEV_ISSUER_PORT, type DevSettings, dcsOf } from './layout.js';

export interface DevPort extends Endpoint {
  what: string;
  protocol: 'tcp' | 'udp';
}

/** Every port that dev mode listens on. */
export function devPorts(settings: DevSettings): DevPort[] {
  const tcp = (what: string, address: string, port: number): DevPort => ({ what, address, port, protocol: 'tcp' });
  const perDc = dcsOf('', settings).flatMap(({ address, hostAddress }): DevPort[] => [
    tcp('the gateway', address, defaultPorts.gateway),
    tcp('DNS', address, DEV_DNS_PORT),
    { ...tcp('DNS', address, DEV_DNS_PORT), protocol: 'udp' },
    tcp('the node service', address, defaultPorts.node),
    tcp('forwarding', address, defaultPorts.peer),
    tcp('etcd', address, defaultPorts.etcdClient),
    tcp('etcd', address, defaultPorts.etcdPeer),
    tcp('NATS', address, defaultPorts.natsClient),
    tcp('NATS', address, defaultPorts.natsPeer),
    tcp('the metrics server', address, defaultPorts.metrics),
    tcp('the host service', hostAddress, defaultHostPorts.service),
    tcp("the host's proxy", hostAddress, defaultHostPorts.proxy),
    tcp("the host's metrics server", hostAddress, defaultHostPorts.metrics),
  ]);
  return settings.oidcIssuer ? perDc : [...perDc, tcp('the dev issuer', settings.address, DEV_ISSUER_PORT)];
}
