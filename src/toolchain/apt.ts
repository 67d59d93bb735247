import { mkdir, readdir, writeFile } from 'node:fs/promises';
import { userInfo } from 'node:os';
import { join } from 'node:path';
import { WeftError } from '../resources/errors.js';
import { runProgram } from '../runtime/processes.js';

const DOWNLOAD_TIMEOUT_MS = 30 * 60_000;

export interface Unpacked {
  name: string;
  version: string;
  paths: string[];
}

/** Fetches and unpacks Debian packages with state of its own, so it needs no root and changes nothing on the system. */
export class PrivateApt {
  private constructor(
    private readonly dir: string,
    private readonly signal: AbortSignal | undefined,
  ) {}

  /** `dir` is for work files, and is the caller's to remove. */
  static async open(dir: string, signal?: AbortSignal): Promise<PrivateApt> {
    await mkdir(join(dir, 'lists/partial'), { recursive: true });
    await mkdir(join(dir, 'cache/archives/partial'), { recursive: true });
    await writeFile(join(dir, 'status'), '');
    const settings = [
      '#clear APT::Update::Pre-Invoke;',
      '#clear APT::Update::Post-Invoke;',
      '#clear APT::Update::Post-Invoke-Success;',
      `Dir::State::Lists "${dir}/lists";`,
      `Dir::State::status "${dir}/status";`,
      `Dir::State::extended_states "${dir}/extended_states";`,
      `Dir::Cache "${dir}/cache";`,
      // Container images turn these off, and every call would then read all the lists again.
      'Dir::Cache::pkgcache "pkgcache.bin";',
      'Dir::Cache::srcpkgcache "srcpkgcache.bin";',
      `Dir::Log "${dir}";`,
      `APT::Sandbox::User "${process.getuid?.() === 0 ? userInfo().username : '_apt'}";`,
      'Debug::NoLocking "true";',
      'Acquire::Languages "none";',
      'Acquire::Retries "2";',
    ];
    await writeFile(join(dir, 'apt.conf'), `${settings.join('\n')}\n`);
    const apt = new PrivateApt(dir, signal);
    // One broken source among the system's must not stop us; having no list at all does.
    const failure = await apt.#run('apt-get', ['update', '--error-on=any']).then(
      () => undefined,
      (error: unknown) => error,
    );
    if (failure && !(await readdir(join(dir, 'lists'))).some((file) => file.includes('_Packages'))) throw failure;
    return apt;
  }

  #run(program: string, args: readonly string[], cwd?: string, onOutput?: (text: string) => void): Promise<string> {
    const env = { ...process.env, LC_ALL: 'C' };
    const options = { cwd, env, onOutput, signal: this.signal, timeoutMs: DOWNLOAD_TIMEOUT_MS };
    return runProgram([program, '-c', join(this.dir, 'apt.conf'), ...args], options);
  }

  /** The package that a metapackage stands for. */
  async resolveMetapackage(name: string): Promise<string> {
    const target = /Depends: (\S+)/.exec(await this.#run('apt-cache', ['depends', name]))?.[1];
    if (!target) throw new WeftError('environment', `apt has no package ${name}`);
    return target;
  }

  /** The shared libraries that `packages` need, but for the C library, which must match the system's loader. */
  async librariesOf(packages: readonly string[]): Promise<string[]> {
    const plan = await this.#run('apt-get', ['install', '--simulate', '--no-install-recommends', ...packages]);
    return [...plan.matchAll(/^Inst (\S+)/gm)]
      .map((match) => match[1] ?? '')
      .filter((name) => /^lib|^zlib1g$|-libs$/.test(name) && name !== 'libc6');
  }

  async unpack(packages: readonly string[], into: string, progress: (text: string) => void): Promise<Unpacked[]> {
    const debs = `${into}.debs`;
    await mkdir(debs, { recursive: true });
    await mkdir(into, { recursive: true });
    await this.#run('apt-get', ['download', ...packages], debs, (text) => {
      for (const [, count] of text.matchAll(/^Get:(\d+) /gm)) progress(`downloading ${count}/${packages.length}`);
    });
    const files = await readdir(debs);
    const unpacked: Unpacked[] = [];
    for (const [index, file] of files.entries()) {
      progress(`unpacking ${index + 1}/${files.length}`);
      const options = { signal: this.signal, timeoutMs: 600_000 };
      const listing = await runProgram(['dpkg-deb', '--vextract', join(debs, file), into], options);
      const [name = '', version = ''] = decodeURIComponent(file).split('_');
      unpacked.push({ name, version, paths: listing.split('\n').map((path) => join(into, path)) });
    }
    return unpacked;
  }
}
