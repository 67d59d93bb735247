// The page is named in the URL's fragment, so a gateway serves one file for all of them.

import { useEffect, useState } from 'preact/hooks';
import { kinds } from '../../resources/kinds.js';
import { DNS_LABEL } from '../../resources/names.js';

export const workloadKinds = [kinds.microvms, kinds.functions, kinds.tasks, kinds.models] as const;
export type WorkloadKind = (typeof workloadKinds)[number];

export function linkTo(...steps: (string | undefined)[]): string {
  return `#/${steps.filter((step) => step !== undefined).join('/')}`;
}

/** Undefined for a kind that has no page. */
export function linkToWorkload(
  kind: string,
  project: string | undefined,
  name: string | undefined,
): string | undefined {
  const plural = workloadKinds.find((each) => each.name === kind)?.plural;
  return plural && project && name && linkTo('workloads', project, plural, name);
}

/** Its steps go into paths of the API, and anyone can send a link. So one that is no name makes the whole unknown. */
function stepsOf(hash: string): string[] {
  const steps = hash.replace(/^#\/?/, '').split('/').filter(Boolean);
  return steps.every((step) => DNS_LABEL.test(step)) ? steps : ['unknown'];
}

export function useRoute(): string[] {
  const [hash, setHash] = useState(location.hash);
  useEffect(() => {
    const follow = (): void => setHash(location.hash);
    follow();
    addEventListener('hashchange', follow);
    return () => removeEventListener('hashchange', follow);
  }, []);
  return stepsOf(hash);
}
