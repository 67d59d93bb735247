import { mkdir, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { WeftError } from '../resources/errors.js';
import type { RegistryReference } from '../resources/image-reference.js';
import type { RegistryAccess } from '../resources/image-source.js';
import { startChild } from '../runtime/child.js';
import type { Outbound } from '../runtime/outbound.js';
import { badImage, tame } from './messages.js';
import { Relay } from './relay.js';

export interface SkopeoOptions {
  reference: RegistryReference;
  access: RegistryAccess;
  outbound: Outbound;
  skopeo: string;
  /** A folder of this operation's own, which the caller removes. */
  home: string;
  signal: AbortSignal;
}

export interface Skopeo {
  relay: Relay;
  /** `version` is `:TAG` or `@DIGEST`. */
  readManifest(version: string): Promise<Buffer>;
  /** Leaves each blob in `dir`, named by the hex of its digest, which skopeo has checked. */
  copy(digest: string, dir: string): Promise<void>;
}

/** Lends `work` a skopeo that sees one repository through a relay, and none of this machine's settings. */
export async function withSkopeo<Result>(
  { reference, access, outbound, skopeo, home, signal }: SkopeoOptions,
  work: (skopeo: Skopeo) => Promise<Result>,
): Promise<Result> {
  const relay = new Relay(reference, access, outbound);
  const settings = join(home, '.config/containers');
  const empty = join(home, 'empty');
  const authFile = join(home, 'auth.json');

  const run = async (args: readonly string[]): Promise<Buffer> => {
    const env = {
      PATH: process.env.PATH,
      HOME: home,
      TMPDIR: home,
      XDG_RUNTIME_DIR: home,
      // Otherwise root's skopeo keeps a cache in /var/lib/containers.
      _CONTAINERS_ROOTLESS_UID: '65534',
      // Should skopeo ever learn of another address, the relay refuses to be its proxy.
      HTTP_PROXY: `http://${relay.host}`,
      HTTPS_PROXY: `http://${relay.host}`,
    };
    relay.failure = undefined;
    const child = startChild([skopeo, '--insecure-policy', '--registries.d', empty, ...args], { env, signal });
    child.stdin.end();
    // It must be gone before its folder is removed, also after an abort.
    const output = await child.stdout.toArray().finally(() => child.ended);
    const complaint = await child.ended;
    if (complaint === undefined) return Buffer.concat(output);
    throw relay.failure ?? explain(complaint.replaceAll(relay.host, reference.host), reference.host);
  };
  const source = (version: string): string => `docker://${relay.host}/${reference.repository}${version}`;
  const flags = (prefix: string): string[] =>
    ['tls-verify=false', `cert-dir=${empty}`, `authfile=${authFile}`].map((flag) => `--${prefix}${flag}`);

  try {
    await relay.start();
    for (const dir of [settings, empty]) await mkdir(dir, { recursive: true, mode: 0o700 });
    await writeFile(join(settings, 'registries.conf'), '');
    const auths = access.credentials ? { [relay.host]: { auth: relay.standIn } } : {};
    await writeFile(authFile, JSON.stringify({ auths }), { mode: 0o600 });
    return await work({
      relay,
      readManifest: (version) => run(['inspect', '--raw', ...flags(''), source(version)]),
      copy: async (digest, dir) => {
        await run(['copy', '--quiet', '--remove-signatures', ...flags('src-'), source(`@${digest}`), `dir:${dir}`]);
      },
    });
  } finally {
    await relay.stop();
  }
}

/** For a failure that the relay did not see. */
function explain(complaint: string, host: string): WeftError {
  if (/no space left/i.test(complaint)) return new WeftError('environment', 'the disk filled up during the pull');
  if (/digest did not match|does not match|size mismatch/i.test(complaint)) {
    return badImage(`${host} sent content that does not match its digest. Push the image again`);
  }
  // Go puts the cause last.
  const cause = tame(complaint.slice(-160));
  return new WeftError('registry_unreachable', `cannot pull from ${host}: ${cause}`);
}
