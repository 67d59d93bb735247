import { type AgentConfig, addressesOf } from '../resources/config.js';
import { WeftError } from '../resources/errors.js';

export function ownDc({ dc, dcs }: AgentConfig): AgentConfig['dcs'][number] {
  const own = dcs.find(({ name }) => name === dc);
  if (!own) throw new WeftError('environment', `"${dc}" is not one of dcs`);
  return own;
}

/** What DNS and the gateway bind. */
export function listenAddresses(config: AgentConfig): string[] {
  return config.listenAddress === undefined ? addressesOf(ownDc(config)) : [config.listenAddress];
}

/** Where this agent reaches a DC. Behind NAT, its own advertised address may not lead back to it. */
export function addressToReach(config: AgentConfig, dc: string): string {
  return (dc === config.dc ? config.listenAddress : undefined) ?? ownDc({ ...config, dc }).address;
}
