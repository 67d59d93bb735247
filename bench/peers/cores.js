// What a second core gives the gateway. The load needs a core too, so this counts the time of the agent's busiest thread,
// which is what limits a gateway that has cores to spare.
import { readdirSync } from 'node:fs';
import { addModel, CHAT_PATH, chatLoad, checkAnswer, startProvider } from './chat.js';
import { readsOf, weftStore } from './record-load.js';
import { CORES, cpuMicrosOf, until } from './stage.js';
import { startWeft } from './weft.js';
import { wrk } from './wrk.js';

const LOADS = {
  Reads: (stage, weft, seconds) => readsOf(stage, weftStore(weft), seconds),
  'Calls to a model': (stage, { dcs: [dc], token }, seconds) =>
    chatLoad(stage, dc.origin + CHAT_PATH, token, { seconds }),
  'New connections': (stage, { dcs: [dc] }, seconds) =>
    wrk(stage, `${dc.origin}/healthz`, { seconds, headers: { Connection: 'close' } }),
};

export async function* contests(stage) {
  const provider = await startProvider(stage);
  const agents = {
    'Weft, two cores': await startWeft(stage, { core: `${CORES.server},${CORES.load}` }),
    'Weft, one core': await startWeft(stage),
  };
  for (const weft of Object.values(agents)) {
    await addModel(weft, 'acme', provider);
    await until('the model', () => checkAnswer(weft.dcs[0].origin + CHAT_PATH, weft));
  }
  for (const [what, load] of Object.entries(LOADS)) {
    const entrantOf = (weft) => async (seconds) => {
      const { pid } = weft.dcs[0].agent;
      const threads = readdirSync(`/proc/${pid}/task`);
      const before = threads.map((thread) => cpuMicrosOf(pid, thread));
      const { requests } = await load(stage, weft, seconds);
      const micros = Math.max(...threads.map((thread, at) => cpuMicrosOf(pid, thread) - before[at]));
      return { rate: (requests / micros) * 1e6 };
    };
    const entrants = Object.fromEntries(Object.entries(agents).map(([name, weft]) => [name, entrantOf(weft)]));
    yield { work: `${what}, in a second of the busiest thread`, entrants };
  }
}
