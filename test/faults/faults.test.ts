import { describe, expect, it } from 'vitest';
import { pause } from '../../src/runtime/waiting.js';
import { seededRandom } from '../support/random.js';
import { testScope } from '../support/scope.js';
import { check } from './checker.js';
import { buildWithout, startCluster } from './cluster.js';
import { faults, runOn } from './faults.js';
import { startWorkload } from './workload.js';

const seed = process.env.WEFT_SEED ?? '1';

async function runFaults(names, { withHosts = true, safeguard } = {}) {
  const scope = testScope();
  const random = seededRandom(seed);
  const shuffled = (items) =>
    items
      .map((item) => [random(), item])
      .sort(([a], [b]) => a - b)
      .map(([, item]) => item);
  const cluster = await startCluster(scope, { withHosts, build: safeguard && buildWithout(scope, safeguard) });
  const { admin, dcs } = cluster;
  const atRest = async () => {
    const leader = await cluster.leader();
    const phases = async (collection) =>
      (await collection.list({ linearizable: true })).items.map(({ status }) => status.phase);
    await expect.poll(() => phases(admin.hosts)).toEqual(withHosts ? Array(3).fill('Ready') : []);
    await expect
      .poll(async () => (await phases(admin.microvms('lab'))).filter((phase) => phase !== 'Running'))
      .toEqual([]);
    return leader;
  };
  await atRest();
  if (withHosts && !safeguard) {
    for (const dc of dcs) await runOn(cluster, dc, `stay-${dc.name}`, 'stay');
    await runOn(cluster, dcs[0], 'move', 'move');
  }
  const { history, finish } = await startWorkload(scope, cluster, seed, { onlyLedger: Boolean(safeguard) });
  for (const [number, name] of shuffled(names).entries()) {
    const leader = await atRest();
    const [anyone] = shuffled(dcs);
    const others = shuffled(dcs.filter((dc) => dc !== leader));
    const fault = { name, start: performance.now() };
    history.faults.push(fault);
    console.log(
      `seed ${seed}, fault ${number + 1} of ${names.length}: ${name} (leader ${leader.name}, picked ${anyone.name})`,
    );
    await faults[name]({ cluster, leader, others, anyone, history, fault, number });
    await pause(1000 + random() * 4000);
    await cluster.heal();
    await atRest();
    fault.end = performance.now();
    await pause(1000);
  }
  await finish();
  return { history, problems: check(history) };
}

describe(`three DCs under faults (seed ${seed})`, () => {
  it('keep every promise', async () => {
    const { history, problems } = await runFaults(Object.keys(faults));
    expect(problems).toEqual([]);
    const count = (op, result) => history.calls.filter((call) => call.op === op && call.result === result).length;
    const work = {
      creates: count('create', 'ok'),
      swaps: count('cas', 'ok'),
      lostRaces: count('cas', 'refused'),
      holds: history.holds.length,
    };
    console.log(work);
    for (const done of Object.values(work)) expect(done).toBeGreaterThan(10);
    expect(history.qemus[0].guests).toHaveLength(4);
  });
});

describe('the checker catches a build', () => {
  it('without the epoch guard', async () => {
    const safeguard = {
      file: 'dist/raft-view/group-commit.js',
      find: /compare: \[\{ key: EPOCH_KEY.*\],/,
      replace: '',
    };
    const { problems } = await runFaults(['let a commit land after its deadline'], { withHosts: false, safeguard });
    expect(problems).toContainEqual(expect.stringMatching(/^once: /));
  });

  it('without the watchdog', async () => {
    const safeguard = { file: 'images/watchdog.sh', find: /\(\(left = .*/, replace: 'left=200' };
    const { problems } = await runFaults(['freeze a node daemon'], { safeguard });
    expect(problems).toContainEqual(expect.stringMatching(/^twice: /));
  });
});
