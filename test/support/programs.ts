import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { userFolder } from '../../src/runtime/files.js';
import { runProgram } from '../../src/runtime/processes.js';
import { findOnPath } from '../../src/toolchain/cache.js';
import { provideHelm } from '../../src/toolchain/helm.js';
import { agentTools, hostTools, program, provide } from '../../src/toolchain/tools.js';

export function debian(name, packageName, path) {
  const bundle = {
    name,
    packages: [packageName],
    libraries: true,
    programs: { [name]: `"$root/${path}"` },
    elsewhere: `install ${name}`,
  };
  return program(bundle, name);
}

const testTools = {
  curl: debian('curl', 'curl', 'usr/bin/curl'),
  dig: debian('dig', 'bind9-dnsutils', 'usr/bin/dig'),
  kdig: debian('kdig', 'knot-dnsutils', 'usr/bin/kdig'),
  unbound: debian('unbound', 'unbound', 'usr/sbin/unbound'),
  registry: debian('docker-registry', 'docker-registry', 'usr/bin/docker-registry'),
  unsquashfs: debian('unsquashfs', 'squashfs-tools', 'usr/bin/unsquashfs'),
};

/** The path of every program that tests use. It throws if one cannot be had. */
export async function programs(options?) {
  return { ...(await provide({ ...agentTools, ...hostTools, ...testTools }, options)), findHelm: provideHelm };
}

/** The path of a program in a conda-forge environment, which is made at first use. */
async function inConda(environment, name, specs) {
  const prefix = join(userFolder('CACHE'), `test-${environment}`);
  const path = join(prefix, 'bin', name);
  const create = ['create', '--yes', '--quiet', '--prefix', prefix, '--override-channels', '--channel', 'conda-forge'];
  if (!existsSync(path)) await runProgram(['micromamba', ...create, ...specs], { timeoutMs: 170_000 });
  return path;
}

/** For the lab only: a program that Debian lacks. `spec` is its package, if that has another name. */
export async function fromConda(name, spec = name) {
  return findOnPath(name) ?? inConda(name, name, [spec]);
}

/** For the lab only: a Python with every library that tests need. They name its folder, so a new one takes effect. */
export function condaPython() {
  const libraries = ['aiohttp', 'dnspython'];
  return inConda(libraries.join('-'), 'python3', libraries);
}
