import { runProgram } from '../../dist/runtime/processes.js';
import { fromDebian } from './programs.js';
import { CORES } from './stage.js';

/** Writes packets as dnsperf reads them, each behind its length. */
export function writeQueries(stage, name, packets) {
  const framed = packets.flatMap((packet) => [Buffer.from([packet.length >> 8, packet.length & 0xff]), packet]);
  return stage.write(`dnsperf/${name}`, Buffer.concat(framed));
}

/** Runs dnsperf, and gives `{ rate }`. It throws on any code but `rcode`, or if over one query in 1,000 is lost. */
export async function dnsperf(stage, { address, port }, { file, seconds, rcode }) {
  const program = await fromDebian('dnsperf', 'dnsperf', 'usr/bin/dnsperf');
  const options = ['-s', address, '-p', port, '-B', '-d', file, '-l', seconds, '-q', 100, '-t', 2];
  const command = ['taskset', '--cpu-list', CORES.load, program, ...options].map(String);
  const output = await runProgram(command, { timeoutMs: (seconds + 60) * 1000, signal: stage.signal });
  const figure = (label) => Number(new RegExp(`${label}:? +([\\d.]+)`).exec(output)?.[1]);
  const completed = figure('Queries completed');
  if (figure(rcode) !== completed || figure('Queries lost') > completed / 1000)
    throw new Error(`${address} lost queries, or did not answer them with ${rcode}:\n${output.slice(-1000)}`);
  return { rate: figure('Queries per second') };
}
