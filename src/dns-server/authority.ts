// The server itself. It knows the cluster only by the changes that it is given, so it can run on any thread.
import { assemble, type Running } from '../runtime/teardown.js';
import { RCODES } from './answer.js';
import { listenTcp, listenUdp, type Responder } from './listeners.js';
import { MicroVmNames, type NameChanges } from './microvm-names.js';
import { ReplyCache } from './reply-cache.js';
import type { Reply } from './wire.js';
import type { Appliance, Zone } from './zone.js';

export const OUTCOMES = [...RCODES, 'dropped'] as const;

export type ZoneChange =
  { kind: 'appliances'; appliances: Appliance[] } | ({ kind: 'all-names' | 'names' } & NameChanges);

export interface AuthoritySettings {
  addresses: readonly string[];
  port: number;
  zone: string;
  gatewayPort: number;
  appliances: Appliance[];
  /** One for each of `OUTCOMES`. */
  counts: Float64Array;
}

export interface Authority extends Running {
  /** It shows in the answer to every query that arrives from now on. */
  change(change: ZoneChange): void;
}

export interface AuthorityHooks {
  onError(error: unknown): void;
  /** The last chance to make a change that the answer must show. */
  beforeAnswer?(): void;
}

export function startAuthority(settings: AuthoritySettings, hooks: AuthorityHooks): Promise<Authority> {
  const { port, gatewayPort, counts } = settings;
  const zoneOf = (appliances: Appliance[], microVms?: MicroVmNames): Zone => ({
    name: settings.zone,
    serial: Math.floor(Date.now() / 1000) % 2 ** 32,
    gatewayPort,
    appliances,
    microVms,
  });
  let zone = zoneOf(settings.appliances);
  let replies = new ReplyCache(zone);

  const change = (change: ZoneChange): void => {
    if (change.kind === 'appliances') {
      zone = zoneOf(change.appliances, zone.microVms);
      replies = new ReplyCache(zone);
      return;
    }
    if (change.kind === 'all-names') zone.microVms = new MicroVmNames();
    zone.microVms?.apply(change);
  };

  const responder: Responder = (packet, transport) => {
    hooks.beforeAnswer?.();
    let reply: Reply | undefined;
    try {
      reply = replies.respond(packet, transport);
    } catch (error) {
      hooks.onError(error);
    }
    const outcome = OUTCOMES.indexOf(reply?.rcode ?? 'dropped');
    counts[outcome] = (counts[outcome] ?? 0) + 1;
    return reply?.bytes;
  };

  return assemble(async (teardown) => {
    for (const address of settings.addresses) {
      teardown.add(await listenUdp({ address, port }, responder));
      teardown.add(await listenTcp({ address, port }, responder));
    }
    return { change };
  });
}
