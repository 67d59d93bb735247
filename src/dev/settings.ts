import { existsSync } from 'node:fs';
import { isIP } from 'node:net';
import { basename } from 'node:path';
import { isLoopback } from '../resources/addressing.js';
import { WeftError } from '../resources/errors.js';
import { type DevSettings, dcsOf, devPaths } from './layout.js';

/** The settings for this start. An address or a count of DCs that is left out stays as the folder last had it. */
export function chooseSettings(dir: string, given: Partial<DevSettings>, last: DevSettings | undefined): DevSettings {
  const { address = last?.address ?? '127.0.0.1', dcs = last?.dcs ?? 1, oidcIssuer, allowEgress } = given;
  const settings = { address, dcs, oidcIssuer, allowEgress };
  if (dcs > 1 && isIP(address) === 6)
    throw new WeftError('invalid', '--dcs 3 needs an address in 127.0.0.0/8: IPv6 has only one on loopback');
  for (const dc of dcsOf(dir, settings)) {
    if (!isIP(dc.address) || !isLoopback(dc.address) || ['127.0.0.0', '127.255.255.255'].includes(dc.address)) {
      throw new WeftError(
        'invalid',
        `--address: ${dc.address} is not a loopback address, and the dev issuer lets anyone in`,
      );
    }
  }
  const startOver = 'use another --dir, or delete its data with "weft dev reset"';
  if (last && last.dcs !== dcs)
    throw new WeftError('conflict', `${dir} holds a cluster made with --dcs ${last.dcs}: ${startOver}`);
  // etcd members know each other by address.
  if (last && dcs > 1 && last.address !== address)
    throw new WeftError('conflict', `${dir} holds a cluster on ${last.address}: ${startOver}`);
  const inTheWay = last
    ? undefined
    : [...Object.values(devPaths(dir)), ...dcsOf(dir, settings).map((dc) => dc.dir)].find(existsSync);
  if (inTheWay)
    throw new WeftError('conflict', `${dir} has a "${basename(inTheWay)}" that is not dev mode's: use another --dir`);
  return settings;
}
