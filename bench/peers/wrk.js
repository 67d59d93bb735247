import { runProgram } from '../../dist/runtime/processes.js';
import { fromDebian } from './programs.js';
import { CORES } from './stage.js';

const REPORT = `
function done(summary, latency)
  local e = summary.errors
  io.write(string.format("\\n%d %d %d %d %d\\n", summary.requests, summary.duration, latency:percentile(99), e.status,
    e.connect + e.read + e.write + e.timeout))
end`;

/**
 * Runs wrk, and gives `{ rate, p99Ms, requests, refused }`. `script` is Lua, and gets `args` in its `init`.
 * It throws on a status of 400 or more, unless `mayRefuse`, and on any broken connection.
 */
export async function wrk(stage, url, { seconds, connections = 32, headers = {}, script = '', args = [], mayRefuse }) {
  const program = await fromDebian('wrk', 'wrk', 'usr/bin/wrk');
  const file = stage.write(`wrk/${crypto.randomUUID()}.lua`, script + REPORT);
  const options = [
    '--threads',
    1,
    '--connections',
    connections,
    '--duration',
    `${seconds}s`,
    '--timeout',
    '30s',
    '--script',
    file,
  ];
  const named = Object.entries(headers).flatMap(([name, value]) => ['--header', `${name}: ${value}`]);
  const command = ['taskset', '--cpu-list', CORES.load, program, ...options, ...named, url, '--', ...args];
  const output = await runProgram(command.map(String), { timeoutMs: (seconds + 60) * 1000, signal: stage.signal });
  const [requests, micros, p99, refused, broken] = output.trim().split('\n').at(-1).split(' ').map(Number);
  if (!(requests > 0) || broken > 0 || (refused > 0 && !mayRefuse)) throw new Error(`${url} failed calls:\n${output}`);
  return { rate: ((requests - refused) / micros) * 1e6, p99Ms: p99 / 1000, requests, refused };
}
