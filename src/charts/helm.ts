// Runs "helm template" on a tenant's chart.

import { readFileSync } from 'node:fs';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { messageOf, WeftError } from '../resources/errors.js';
import { plain } from '../resources/plain-text.js';
import { formatSize, MiB } from '../resources/quantity.js';
import { startChild } from '../runtime/child.js';
import { unlessAborted, withDeadline } from '../runtime/deadline.js';
import { pause } from '../runtime/waiting.js';

export const renderLimits = { ms: 10_000, memoryBytes: 384 * MiB, outputBytes: MiB };

/** Each is run by sh in the work folder, with helm as $0. A limit on addresses would not do: Go reserves far more than it uses. */
const LIMIT = `ulimit -d ${renderLimits.memoryBytes / 1024} && ulimit -t ${(3 * renderLimits.ms) / 1000}`;
const IN_CELL = `${LIMIT} && touch helm && mount --bind "$0" helm && exec chroot . /helm "$@"`;
const IN_THE_OPEN = `{ ${LIMIT}; } 2>/dev/null; cd "$1" && shift && exec "$0" "$@"`;

interface Rendering {
  archive: Uint8Array;
  values: object;
  release: string;
  namespace: string;
}

const MEMORY_CHECK_MS = 20;

/** Linux lets one allocation of any size past `ulimit -d` if it lies in space that was reserved before, as Go's do. */
function isPastMemoryLimit(pid: number | undefined): boolean {
  try {
    const [, kibibytes] = /^VmData:\s*(\d+)/m.exec(readFileSync(`/proc/${pid}/status`, 'utf8')) ?? [];
    return Number(kibibytes) * 1024 > renderLimits.memoryBytes;
  } catch {
    return false;
  }
}

async function run(command: readonly string[], signal: AbortSignal): Promise<string> {
  const env = {
    PATH: `${process.env.PATH}:/usr/sbin:/sbin`,
    HOME: '/nonexistent',
    GOMAXPROCS: '2',
    GOMEMLIMIT: '192MiB',
  };
  const child = startChild(command, { env, signal });
  child.stdin.end();
  const outOfMemory = new WeftError('invalid', `helm ran out of its ${formatSize(renderLimits.memoryBytes)} of memory`);
  let tookTooMuch = false;
  const watch = setInterval(() => {
    tookTooMuch ||= isPastMemoryLimit(child.pid);
    if (tookTooMuch) child.kill();
  }, MEMORY_CHECK_MS);
  const ended = child.ended.finally(() => clearInterval(watch));
  ended.catch(() => {});
  const chunks: Buffer[] = [];
  let bytes = 0;
  try {
    for await (const chunk of child.stdout) {
      bytes += chunk.length;
      if (bytes > renderLimits.outputBytes)
        throw new WeftError('invalid', `it renders to more than ${formatSize(renderLimits.outputBytes)}`);
      chunks.push(chunk);
    }
  } catch (error) {
    child.kill();
    await ended;
    throw tookTooMuch ? outOfMemory : error;
  }
  const complaint = await ended;
  if (tookTooMuch) throw outOfMemory;
  if (complaint === undefined) return Buffer.concat(chunks).toString();
  const [, said] = /^Error: (.*?)(?:\s*Use --debug.*)?$(?![\s\S])/ms.exec(complaint) ?? [];
  // Go's runtime prints no such line when it is refused memory.
  if (said === undefined && /out of memory|cannot allocate|runtime\./.test(complaint)) throw outOfMemory;
  throw new WeftError('invalid', `helm: ${plain((said ?? complaint).replace(/\s+/g, ' ')).slice(0, 1000)}`);
}

async function inFolder<Result>(work: (dir: string) => Promise<Result>): Promise<Result> {
  const dir = await mkdtemp(join(tmpdir(), 'weft-chart-'));
  return work(dir).finally(() => rm(dir, { recursive: true, force: true }));
}

export class Helm {
  /** Renderings take turns: the smallest appliance has room for one that uses all its memory. */
  #last: Promise<unknown> = Promise.resolve();

  private constructor(
    private readonly program: string,
    /** Confined, it gets no network, and no file but the chart. That takes Linux's namespaces, and a helm that is linked statically. */
    readonly whyUnconfined?: string,
  ) {}

  static async open(program: string, signal: AbortSignal): Promise<Helm> {
    const confined = new Helm(program);
    const probe = (): Promise<string> => inFolder((dir) => run(confined.#command(dir, ['version']), signal));
    // The verdict lasts, so one passing failure must not decide it.
    return probe()
      .catch(() => pause(500, signal).then(probe))
      .then(
        () => confined,
        (error) => (signal.aborted ? Promise.reject(error) : new Helm(program, messageOf(error))),
      );
  }

  get isConfined(): boolean {
    return this.whyUnconfined === undefined;
  }

  render(rendering: Rendering, signal: AbortSignal): Promise<string> {
    const rendered = this.#last.then(() => this.#render(rendering, signal));
    this.#last = rendered.catch(() => {});
    return unlessAborted(rendered, signal);
  }

  #render({ archive, values, release, namespace }: Rendering, outer: AbortSignal): Promise<string> {
    outer.throwIfAborted();
    const late = new WeftError('invalid', `helm did not render it within ${renderLimits.ms / 1000} s`);
    return inFolder(async (dir) => {
      await writeFile(join(dir, 'chart.tgz'), archive);
      await writeFile(join(dir, 'values.json'), JSON.stringify(values));
      // A schema's $ref is a chart's one way to a URL or a file.
      const guard = this.isConfined ? [] : ['--skip-schema-validation'];
      const args = [
        'template',
        release,
        './chart.tgz',
        '--namespace',
        namespace,
        '--values',
        'values.json',
        '--include-crds',
        ...guard,
      ];
      return withDeadline(outer, renderLimits.ms, late, (signal) => run(this.#command(dir, args), signal));
    });
  }

  #command(dir: string, args: readonly string[]): string[] {
    if (!this.isConfined) return ['sh', '-c', IN_THE_OPEN, this.program, dir, ...args];
    const asRoot = process.geteuid?.() === 0 ? [] : ['-r'];
    return ['unshare', ...asRoot, '-n', '-m', 'sh', '-c', `cd "$1" && shift && ${IN_CELL}`, this.program, dir, ...args];
  }
}
