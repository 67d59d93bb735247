// Runs the entrants of a contest in turns, and compares Weft with each in the same round.

export function median(values) {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

/**
 * A contest is `{ work, entrants, target, check }`. Each entrant is `(seconds) => { rate, p99Ms? }`, and throws on a wrong answer.
 * The first is the one that is judged. `target` is `{ entrant, ratio, p99? }`, where `p99` asks for one that is no worse.
 * `check` throws if what the runs have left behind is wrong.
 */
export async function hold({ work, entrants, target, check, warmUpSeconds = 12 }, { rounds, seconds }) {
  const names = Object.keys(entrants);
  const runs = new Map(names.map((name) => [name, []]));
  // Node compiles a path as it is used, on the same core. The peers need only fill their caches and pools.
  for (const name of names) await entrants[name](name.startsWith('Weft') ? warmUpSeconds : 2);
  for (let round = 0; round < rounds; round++)
    for (const name of round % 2 ? names.toReversed() : names) runs.get(name).push(await entrants[name](seconds));
  await check?.();

  const own = runs.get(names[0]);
  const p99Of = (results) => median(results.map(({ p99Ms }) => p99Ms));
  return names.map((name) => {
    const results = runs.get(name);
    const ratios = name === names[0] ? undefined : results.map(({ rate }, round) => own[round].rate / rate);
    const goal = target?.entrant === name ? target : undefined;
    const met = goal && median(ratios) >= goal.ratio && (!goal.p99 || p99Of(own) <= p99Of(results));
    return { work, name, rate: median(results.map(({ rate }) => rate)), p99Ms: p99Of(results), ratios, goal, met };
  });
}

export const HEADING =
  '| Work | Server | Per second | p99, ms | First ÷ this (range) | Target |\n|---|---|---|---|---|---|';

export function rowOf({ work, name, rate, p99Ms, ratios, goal, met }) {
  const range = ratios && `${Math.min(...ratios).toFixed(2)} to ${Math.max(...ratios).toFixed(2)}`;
  const cells = [
    ratios ? '' : work,
    name,
    Math.round(rate).toLocaleString('en'),
    Number.isNaN(p99Ms) ? '' : Number(p99Ms.toPrecision(2)),
    ratios ? `${median(ratios).toFixed(2)} (${range})` : '',
    goal ? `${goal.ratio}${goal.p99 ? ', p99 no worse' : ''}: ${met ? 'met' : '**missed**'}` : '',
  ];
  return `| ${cells.join(' | ')} |`;
}
