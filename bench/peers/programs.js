// The peers and the load generators. They go into Weft's cache, and the system is not changed.
import { spawnSync } from 'node:child_process';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { userFolder } from '../../dist/runtime/files.js';
import { runProgram } from '../../dist/runtime/processes.js';
import { program, provide } from '../../dist/toolchain/tools.js';

const VERSION_FLAGS = {
  coredns: '-version',
  knotd: '-V',
  haproxy: '-v',
  nginx: '-v',
  nomad: 'version',
  consul: 'version',
  traefik: 'version',
};

/** Of the peers that have been asked for. */
export const versions = new Map();

function noted(name, path) {
  if (VERSION_FLAGS[name] && !versions.has(name)) {
    const { stdout, stderr } = spawnSync(path, [VERSION_FLAGS[name]], {
      env: { PATH: process.env.PATH, CHECKPOINT_DISABLE: '1' },
    });
    versions.set(name, /\d+\.\d+\.\d+/.exec(`${stdout}${stderr}`)?.[0]);
  }
  return path;
}

/** The path of a program in a Debian package. `more` are packages that it needs and that do not look like libraries. */
export async function fromDebian(name, packageName, path, more = []) {
  const bundle = {
    name: `bench-${name}`,
    packages: [packageName, ...more],
    libraries: true,
    programs: { [name]: `"$root/${path}"` },
    elsewhere: `install ${name}`,
  };
  return noted(name, (await provide({ tool: program(bundle, name) })).tool);
}

export async function fromConda(name) {
  const prefix = join(userFolder('CACHE'), `bench-${name}`);
  const path = join(prefix, 'bin', name);
  const create = ['create', '--yes', '--quiet', '--prefix', prefix, '--override-channels', '--channel', 'conda-forge'];
  if (!existsSync(path)) await runProgram(['micromamba', ...create, name], { timeoutMs: 900_000 });
  return noted(name, path);
}
