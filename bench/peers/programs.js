// The peers and the load generators. They go into Weft's cache, and the system is not changed.
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { userFolder } from '../../dist/runtime/files.js';
import { runProgram } from '../../dist/runtime/processes.js';
import { program, provide } from '../../dist/toolchain/tools.js';

/** The path of a program in a Debian package. `more` are packages that it needs and that do not look like libraries. */
export async function fromDebian(name, packageName, path, more = []) {
  const bundle = {
    name: `bench-${name}`,
    packages: [packageName, ...more],
    libraries: true,
    programs: { [name]: `"$root/${path}"` },
    elsewhere: `install ${name}`,
  };
  return (await provide({ tool: program(bundle, name) })).tool;
}

export async function fromConda(name) {
  const prefix = join(userFolder('CACHE'), `bench-${name}`);
  const path = join(prefix, 'bin', name);
  const create = ['create', '--yes', '--quiet', '--prefix', prefix, '--override-channels', '--channel', 'conda-forge'];
  if (!existsSync(path)) await runProgram(['micromamba', ...create, name], { timeoutMs: 900_000 });
  return path;
}
