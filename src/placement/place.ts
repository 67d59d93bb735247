import { formatSize } from '../resources/quantity.js';

export interface Amounts {
  vcpu: number;
  ramBytes: number;
  scratchBytes: number;
  ports: number;
}

export interface Candidate {
  name: string;
  ready: boolean;
  cordoned: boolean;
  capacity: Amounts;
  used: Amounts;
}

export interface Request {
  demand: Amounts;
  /** The host that already holds this microVM's scratch disk. It can run nowhere else. */
  home?: string | undefined;
  /** The host that it is moving away from. */
  leaving?: string | undefined;
}

export type Decision =
  | { host: string }
  | {
      host?: undefined;
      /** Counts the hosts by cause. */
      reason: string;
      /** No host could take it even when empty, so waiting is useless. */
      never: boolean;
    };

const dimensions: [keyof Amounts, (amount: number) => string][] = [
  ['vcpu', (count) => `${count} vCPU`],
  ['ramBytes', (bytes) => `${formatSize(bytes)} of RAM`],
  ['scratchBytes', (bytes) => `${formatSize(bytes)} of scratch`],
  ['ports', (count) => `${count} ports`],
];

/** Why a host is ruled out, worded to follow a count of hosts. */
type Filter = (host: Candidate, request: Request) => string | undefined;

const tooSmall: Filter = ({ capacity }, { demand }) => {
  const short = dimensions.find(([name]) => capacity[name] < demand[name]);
  return short && `with less than ${short[1](demand[short[0]])} in all`;
};

const tooFull: Filter = ({ capacity, used }, { demand }) => {
  const short = dimensions.find(([name]) => capacity[name] - used[name] < demand[name]);
  return short && `with less than ${short[1](demand[short[0]])} free`;
};

// A host is counted under the first filter that rules it out, so the cause that lasts longest comes first.
const filters: Filter[] = [
  (host, { leaving }) => (host.name === leaving ? 'that it is leaving' : undefined),
  tooSmall,
  (host, { home }) => (host.cordoned && home === undefined ? 'cordoned' : undefined),
  (host) => (host.ready ? undefined : 'not ready'),
  tooFull,
];

/** The share of the host that stays free. The fullest host that fits wins, which keeps others whole for big guests. */
function slack({ capacity, used }: Candidate, { demand }: Request): number {
  const left = (name: keyof Amounts): number => (capacity[name] - used[name] - demand[name]) / capacity[name];
  return left('vcpu') + left('ramBytes');
}

export function place(request: Request, allHosts: readonly Candidate[]): Decision {
  const hosts = allHosts.filter(({ name }) => request.home === undefined || name === request.home);
  const causes = new Map<string, number>();
  let best: Candidate | undefined;
  for (const host of hosts) {
    const cause = filters.reduce<string | undefined>((found, filter) => found ?? filter(host, request), undefined);
    if (cause) causes.set(cause, (causes.get(cause) ?? 0) + 1);
    else if (!best || (slack(host, request) - slack(best, request) || host.name.localeCompare(best.name)) < 0)
      best = host;
  }
  if (best) return { host: best.name };
  const never = hosts.every((host) => tooSmall(host, request));
  if (hosts.length === 0) return { never, reason: 'no host has joined the cluster' };
  const counts = [...causes].sort((a, b) => b[1] - a[1]).map(([cause, count]) => `${count} ${cause}`);
  const scope = request.home === undefined ? '' : ` (its scratch disk is on ${request.home})`;
  return { never, reason: `0 of ${hosts.length} hosts fit${scope}: ${counts.join(', ')}` };
}
