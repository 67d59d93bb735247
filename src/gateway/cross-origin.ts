// Lets the console, loaded from one gateway, go on through another. No other page may read an answer.

import type { IncomingMessage, ServerResponse } from 'node:http';
import { applianceName, hostPort } from '../resources/addressing.js';
import { type AgentConfig, addressesOf } from '../resources/config.js';

const PREFLIGHT = {
  'access-control-allow-methods': 'GET, PUT, POST, PATCH, DELETE',
  // The star does not cover authorization.
  'access-control-allow-headers': 'authorization, *',
  'access-control-max-age': '600',
};

/** All that the cluster's own certificates name. */
export function gatewayOrigins({ dcs, zone, ports }: AgentConfig): string[] {
  const hosts = [`api.${zone}`, ...dcs.flatMap((dc) => [applianceName(dc.name, zone), ...addressesOf(dc)])];
  return hosts.map((host) => new URL(`https://${hostPort(host, ports.gateway)}`).origin);
}

/** The function gives true if it has answered the request, which was a preflight. */
export function admitOrigins(
  origins: readonly string[],
): (incoming: IncomingMessage, outgoing: ServerResponse) => boolean {
  return ({ method, headers }, outgoing) => {
    const { origin } = headers;
    if (origin === undefined || !origins.includes(origin)) return false;
    outgoing.setHeader('access-control-allow-origin', origin).setHeader('access-control-expose-headers', '*');
    if (method !== 'OPTIONS' || !headers['access-control-request-method']) return false;
    outgoing.writeHead(204, PREFLIGHT).end();
    return true;
  };
}
