// Whether any host could ever run a replica.

import { requestOf } from '../placement/model.js';
import type { State } from '../raft-view/state.js';
import { invalidField, listSome, quote, WeftError } from '../resources/errors.js';
import type { Release } from '../resources/stored-release.js';
import type { Template } from '../resources/template.js';
import { currentSize } from './flavors.js';
import { type Owned, rowOf } from './owned.js';
import { chartStatusOf, membersOf } from './releases.js';
import { openScheduler } from './scheduling.js';
import { checkSecrets } from './secrets.js';
import { whyNever } from './starting.js';
import { usesOf } from './templates.js';

export function checkAzs(state: State, azs: readonly string[] | undefined): void {
  const known = [...new Set(state.all('hosts').map(({ row }) => row.spec.az))].sort();
  const unknown = azs?.find((az) => !known.includes(az));
  if (unknown)
    throw invalidField('spec.azs', `no host is in AZ ${quote(unknown)}; the AZs are: ${listSome(known, 10)}`);
}

/** Throws unless a release has its secrets, and some host could run all its pods. */
export function checkRelease(state: State, lead: Owned, release: Release): void {
  for (const { spec } of usesOf({}, { release })) checkSecrets(state, { project: lead.project, spec }, 'spec.chart');
  const probes = membersOf(state, lead, release).map((member) => rowOf(state, member));
  const never = whyNever(openScheduler(state), state, probes)?.join('; ');
  if (!never) return;
  const pods = chartStatusOf(state, release).pods.map(
    ({ name, vcpu, ram, gpu }) => `${name} (${vcpu} vCPU, ${ram}${gpu ? `, ${gpu} GPU` : ''})`,
  );
  throw new WeftError('unplaceable', `cannot place ${listSome(pods)} on one host: ${never}`, [
    { field: 'spec', message: never },
  ]);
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
