// The ways into a cluster that its own keys open.
import { userInfo } from 'node:os';
import { WeftClient } from '../client/weft-client.js';
import { hostPort } from '../resources/addressing.js';
import { defaultPorts } from '../resources/config.js';
import { signAdminToken } from '../runtime/pki.js';
import type { ClusterFolder } from './cluster-folder.js';

/** Names who ran the command in the audit log. */
export function operatorName(): string {
  try {
    return process.env.SUDO_USER || userInfo().username;
  } catch {
    return 'operator';
  }
}

/** By address, so that it needs neither DNS nor the gateway's own certificate. */
export function operatorClient({ layout, keys }: ClusterFolder, timeoutMs: number): WeftClient {
  const port = layout.ports.gateway ?? defaultPorts.gateway;
  return new WeftClient({
    servers: layout.dcs.map(({ address }) => `https://${hostPort(address, port)}`),
    ca: keys.agentsCa.cert,
    token: () => signAdminToken(keys, operatorName(), 300),
    timeoutMs,
  });
}
