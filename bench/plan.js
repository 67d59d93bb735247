// `weft plan` on a large fleet, and on one a tenth the size: the time from start to exit, and the peak memory.
import { spawnSync } from 'node:child_process';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { stringify } from 'yaml';
import { packageFile } from '../dist/runtime/files.js';

const RUNS = 3;
const H200 = 'nvidia-h200';
const flavors = {
  small: { vcpu: 2, ram: '4Gi' },
  medium: { vcpu: 4, ram: '16Gi', scratch: '20Gi' },
  large: { vcpu: 16, ram: '64Gi', scratch: '100Gi' },
  'gpu-1': { vcpu: 8, ram: '64Gi', gpu: 1, gpuType: H200 },
  'gpu-2': { vcpu: 16, ram: '128Gi', gpu: 2, gpuType: H200 },
  'gpu-8': { vcpu: 64, ram: '512Gi', gpu: 8, gpuType: H200 },
};
const rules = [
  { host: 'different' },
  { az: 'same', rack: 'different' },
  { rack: 'same' },
  { host: 'same' },
  { az: 'different', preferred: true },
];

/** Two hosts in five have eight cards. A fifth of the microVMs are in mixed groups of four, and a tenth are pinned. */
function fleet(hosts, microvms) {
  let state = 1;
  const pick = (count) => {
    state = (state * 48_271) % 2_147_483_647;
    return state % count;
  };
  const records = Object.entries(flavors).map(([name, spec]) => ({ kind: 'Flavor', name, spec }));
  for (let n = 0; n < hosts; n++) {
    const gpus = Array.from({ length: n % 5 < 2 ? 8 : 0 }, (_, card) => ({
      type: H200,
      address: `0000:1${card}:00.0`,
      numaNode: card >> 2,
    }));
    const status = { hypervisor: 'qemu-kvm', vcpu: 128, ram: '1Ti', scratch: '4Ti', gpus };
    records.push({
      kind: 'Host',
      name: `host-${n}`,
      labels: { tier: `t${n % 2}` },
      spec: { az: 'abc'[n % 3], rack: `r${Math.floor(n / 60)}` },
      status,
    });
  }
  const mix = [
    ...Array(100).fill('small'),
    ...Array(66).fill('medium'),
    ...Array(20).fill('large'),
    ...Array(10).fill('gpu-1'),
    'gpu-2',
    'gpu-2',
    'gpu-2',
    'gpu-8',
  ];
  for (let n = 0; n < microvms; n++) {
    const project = `p${Math.floor(n / 1000)}`;
    const rule = n % 20 < 4 ? `rule-${Math.floor(n / 20)}` : undefined;
    if (n % 20 === 0) records.push({ kind: 'Rule', project, name: rule, spec: rules[pick(rules.length)] });
    const pin = n % 20 === 4 ? { az: 'abc'[pick(3)] } : n % 20 === 5 ? { hostSelector: { tier: `t${pick(2)}` } } : {};
    records.push({
      kind: 'MicroVM',
      project,
      name: `vm-${n}`,
      spec: { image: 'busybox', flavor: mix[pick(mix.length)], rule, ...pin },
    });
  }
  return records;
}

const formats = {
  JSON: (records) => JSON.stringify(records),
  'YAML documents': (records) => records.map((record) => stringify(record)).join('---\n'),
  'YAML list': (records) => records.map((record) => stringify([record])).join(''),
};

function measure(file) {
  const peak = 'data:text/javascript,process.on("exit",()=>console.error(process.resourceUsage().maxRSS))';
  const startedAt = performance.now();
  const args = ['--import', peak, packageFile('bin/weft.js'), 'plan', '-f', file, '-o', 'json'];
  const { status, stdout, stderr } = spawnSync(process.execPath, args, { encoding: 'utf8', maxBuffer: 2 ** 30 });
  if (status !== 0) throw new Error(stderr);
  return {
    seconds: (performance.now() - startedAt) / 1000,
    mebibytes: Number(stderr) / 1024,
    plan: JSON.parse(stdout),
  };
}

/** Fast is worth nothing if a host is overfilled. */
function verify(records, { placed }) {
  const flavorOf = new Map(
    records.filter(({ kind }) => kind === 'MicroVM').map(({ name, spec }) => [name, flavors[spec.flavor]]),
  );
  const vcpu = new Map();
  for (const { name, host } of placed) vcpu.set(host, (vcpu.get(host) ?? 0) + flavorOf.get(name).vcpu);
  const cards = placed.flatMap(({ host, gpus }) => gpus.map((address) => `${host} ${address}`));
  if ([...vcpu.values()].some((sum) => sum > 128) || new Set(cards).size < cards.length)
    throw new Error('the plan is wrong');
}

const dir = mkdtempSync(join(tmpdir(), 'weft-bench-'));
try {
  for (const [format, write] of Object.entries(formats)) {
    const [small, large] = [10, 1].map((part) => {
      const records = fleet(5000 / part, 100_000 / part);
      writeFileSync(join(dir, 'fleet'), write(records));
      const runs = Array.from({ length: RUNS }, () => measure(join(dir, 'fleet'))).sort(
        (a, b) => a.seconds - b.seconds,
      );
      verify(records, runs[0].plan);
      return { ...runs[RUNS >> 1], mebibytes: Math.max(...runs.map((run) => run.mebibytes)) };
    });
    const growth = large.seconds / small.seconds;
    const figures = `${large.seconds.toFixed(1)} s, ${large.mebibytes.toFixed(0)} MiB; a tenth ${small.seconds.toFixed(1)} s; growth ${growth.toFixed(1)}`;
    console.log(`${format}: ${large.plan.placed.length} of 100000 placed in ${figures}`);
    if (growth > 15 || large.mebibytes >= 1024) process.exitCode = 1;
  }
} finally {
  rmSync(dir, { recursive: true, force: true });
}
