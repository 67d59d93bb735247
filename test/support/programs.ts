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
  dig: debian('dig', 'bind9-dnsutils', 'usr/bin/dig'),
  kdig: debian('kdig', 'knot-dnsutils', 'usr/bin/kdig'),
  unbound: debian('unbound', 'unbound', 'usr/sbin/unbound'),
  registry: debian('docker-registry', 'docker-registry', 'usr/bin/docker-registry'),
  unsquashfs: debian('unsquashfs', 'squashfs-tools', 'usr/bin/unsquashfs'),
};

/** The path of every program that tests use. It throws if one cannot be had. */
export function programs(options?) {
  return provide({ ...agentTools, ...hostTools, ...testTools }, options);
}
