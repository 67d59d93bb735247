// Whether any host could ever run a replica.

import { requestOf } from '../placement/model.js';
import type { State } from '../raft-view/state.js';
import { invalidField, listSome, quote } from '../resources/errors.js';
import type { Template } from '../resources/template.js';
import { openScheduler } from './scheduling.js';
import { currentSize } from './starting.js';

export function checkAzs(state: State, azs: readonly string[] | undefined): void {
  const known = [...new Set(state.all('hosts').map(({ row }) => row.spec.az))].sort();
  const unknown = azs?.find((az) => !known.includes(az));
  if (unknown)
    throw invalidField('spec.azs', `no host is in AZ ${quote(unknown)}; the AZs are: ${listSome(known, 10)}`);
}

export function whyNoHost(
  state: State,
  name: string,
  { flavor, hostSelector }: Template,
  azs: string[] | undefined,
  { weightBytes, build }: { weightBytes?: number | undefined; build?: string | undefined } = {},
): string | undefined {
  const weights = weightBytes ? { key: name, bytes: weightBytes } : undefined;
  const request = { ...requestOf(name, { hostSelector }, currentSize(state, flavor)), azs, weights, build };
  return openScheduler(state)
    .whyNever({ members: [request], peers: [] })
    ?.join('; ');
}
