import { readFileSync } from 'node:fs';
import { basename } from 'node:path';
import { runProgram } from '../../src/runtime/processes.js';
import { layer, writeLayout } from './oci.js';
import { fromConda, programs } from './programs.js';

/**
 * Writes an OCI layout of conda-forge's llama-server, with a shell and the entries `more`. Of MKL it has only the part
 * that loads the rest, which takes hundreds of MiB and is not needed for batches of up to 16 tokens.
 */
export async function writeLlamaImage(dir, more = []) {
  // One version, since the lab matches its log text and its error types.
  const server = await fromConda('llama-server', 'llama.cpp=9222=cpu_mkl*');
  const { busybox } = await programs();
  const linked = await runProgram(['ldd', server]);
  const copy = (name, path) => ({ name, content: readFileSync(path), mode: 0o755 });
  const libraries = [...linked.matchAll(/^\s*(\S+)(?: => (\S+))? \(0x/gm)]
    .map(([, name, path = name]) => ({ name, path }))
    .filter(({ path }) => path.startsWith('/'))
    .map(({ name, path }) => copy(name.startsWith('/') ? name.slice(1) : `lib/${basename(name)}`, path));
  const tools = ['sh', 'cp', 'cut', 'grep', 'tr', 'touch', 'wget', 'pidof'];
  const entries = [
    copy('bin/llama-server', server),
    ...libraries,
    copy('bin/busybox', busybox),
    ...tools.map((tool) => ({ name: `bin/${tool}`, type: 'symlink', linkname: 'busybox' })),
    ...more,
  ];
  return writeLayout(dir, { layers: [layer(entries)], config: { Entrypoint: ['/bin/llama-server'] } });
}
