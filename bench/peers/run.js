// Weft beside its peers: `npm run bench -- [GROUP...] [--rounds 5] [--seconds 3] [--only NAME,...]`. See docs/performance.md.
import { cpus } from 'node:os';
import { parseArgs } from 'node:util';
import { HEADING, hold, rowOf } from './contest.js';
import { versions } from './programs.js';
import { moveToLoadCore, onStage } from './stage.js';

/** Each is a file here whose `contests(stage, wants)` starts the servers for which `wants(name)` holds, and yields its contests. */
const GROUPS = ['dns', 'api', 'proxy', 'placement', 'cores'];

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    rounds: { type: 'string', default: '5' },
    seconds: { type: 'string', default: '3' },
    only: { type: 'string' },
  },
});
const timing = { rounds: Number(values.rounds), seconds: Number(values.seconds) };
const unknown = positionals.find((group) => !GROUPS.includes(group));
if (unknown) throw new Error(`there is no group ${unknown}; the groups are: ${GROUPS.join(', ')}`);
if (!Object.values(timing).every((each) => Number.isInteger(each) && each > 0))
  throw new Error('--rounds and --seconds take whole numbers');
const wants = (name) => values.only?.toLowerCase().split(',').includes(name.toLowerCase()) ?? true;

moveToLoadCore();
console.log(
  `${cpus()[0].model}, Node ${process.version}; medians of ${timing.rounds} rounds of ${timing.seconds} s\n\n${HEADING}`,
);
for (const group of positionals.length > 0 ? positionals : GROUPS) {
  const { contests } = await import(`./${group}.js`);
  await onStage(async (stage) => {
    for await (const contest of contests(stage, wants)) {
      const rows = await hold(contest, timing);
      console.log(rows.map(rowOf).join('\n'));
      if (rows.some(({ met }) => met === false)) process.exitCode = 1;
    }
  });
}
console.log(`\n${[...versions].map((pair) => pair.join(' ')).join(', ')}`);
