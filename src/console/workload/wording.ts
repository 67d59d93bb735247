import type { WorkloadKind } from '../data/route.js';

export function nounOf({ noun }: WorkloadKind): string {
  return noun === 'microvm' ? 'microVM' : noun;
}

export function labelsOf({ labels }: { labels: Record<string, string> }): string[] {
  return Object.entries(labels).map((pair) => pair.join('='));
}
