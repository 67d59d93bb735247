// The Node that goes into the image and the host package.
import { copyFile, mkdir, open, realpath } from 'node:fs/promises';
import { join } from 'node:path';
import { z } from 'zod';
import { messageOf, WeftError } from '../resources/errors.js';
import { runProgram } from '../runtime/processes.js';
import type { DebianTree } from './debian-tree.js';
import { LOADER, librariesOf } from './shared-libraries.js';

const OLDEST = { major: 20, minor: 19 };
const ELF_64 = '\x7fELF\x02';
const X86_64 = 0x3e;
const SYSTEM_LOADER = [`/lib64/${LOADER}`];
/** Every Debian has these, since apt needs them. */
const BASE_LIBRARY = /^(\/usr)?\/lib.*\/lib(c|m|dl|rt|util|resolv|pthread|stdc\+\+|gcc_s)\.so[.\d]*$/;

const REPORT = 'JSON.stringify({ version: process.versions.node, defines: process.config.target_defaults.defines })';
const reportSchema = z.object({ version: z.string().regex(/^\d+\.\d+\.\d+/), defines: z.array(z.string()).catch([]) });

export interface NodeRuntime {
  path: string;
  version: string;
  /** The libraries that must go with it, by name. */
  libraries: Map<string, string>;
}

/** The last day of security fixes. An even release gets three years, and an odd one eight months, until 27 ends those. */
export function endOfLife(version: string): string {
  const major = Number.parseInt(version, 10);
  if (major >= 27) return `${2003 + major}-04-30`;
  return major % 2 === 0 ? `${2016 + major / 2}-04-30` : `${2014 + (major - 1) / 2}-06-01`;
}

async function isForThisPlatform(path: string): Promise<boolean> {
  const file = await open(path);
  const { buffer } = await file.read({ buffer: Buffer.alloc(20) }).finally(() => file.close());
  return buffer.toString('latin1').startsWith(ELF_64) && buffer.readUInt16LE(18) === X86_64;
}

export async function inspectNode(given: string, signal: AbortSignal): Promise<NodeRuntime> {
  const refusal = (why: string): WeftError =>
    new WeftError('invalid', `cannot use ${given} as the appliance's Node: ${why}`);
  const fail = (error: unknown): never => {
    throw refusal(messageOf(error));
  };
  const path = await realpath(given).catch(fail);
  if (!(await isForThisPlatform(path).catch(fail))) throw refusal('it is no x86-64 Linux program');
  const ask = (...args: string[]): Promise<string> => runProgram([path, ...args], { env: {}, signal });
  if (!/^v\d+\.\d+\.\d+\S*\n$/.test(await ask('--version').catch(fail))) throw refusal('it is not Node');
  const { version, defines } = await ask('-p', REPORT)
    .then((text) => reportSchema.parse(JSON.parse(text)))
    .catch(() => fail('it is not Node'));
  const [major = 0, minor = 0] = version.split('.').map(Number);
  if (major < OLDEST.major || (major === OLDEST.major && minor < OLDEST.minor))
    throw refusal(`it is Node ${version}, and Weft needs ${OLDEST.major}.${OLDEST.minor} or later`);
  if (defines.some((define) => define.startsWith('NODE_SHARED_BUILTIN_')))
    throw refusal("it keeps parts of itself in other files, as Debian's does: give --node a build from nodejs.org");
  const libraries = [...(await librariesOf(path, SYSTEM_LOADER).catch(fail))];
  return { path, version, libraries: new Map(libraries.filter(([, file]) => !BASE_LIBRARY.test(file))) };
}

export interface CopiedNode {
  /** Whether it must be told where its own libraries are. */
  needsLibraryPath: boolean;
  /** What it takes from Debian. */
  debianLibraries: Map<string, string>;
}

/** Copies it to `home`/bin and `home`/lib, and checks that it runs there with the C library of `tree`. */
export async function copyNode(node: NodeRuntime, home: string, tree: DebianTree): Promise<CopiedNode> {
  const program = join(home, 'bin/node');
  const own = join(home, 'lib');
  for (const folder of [join(home, 'bin'), own]) await mkdir(folder, { recursive: true });
  await copyFile(node.path, program);
  for (const [name, file] of node.libraries) await copyFile(file, join(own, name));
  await runProgram([...tree.loader(own), program, '-e', '0'], { env: {} }).catch((error) => {
    throw new WeftError('invalid', `${node.path} does not run with Debian's libraries: ${messageOf(error)}`);
  });
  const unaided = await librariesOf(program, SYSTEM_LOADER).catch(() => new Map<string, string>());
  const all = [...(await librariesOf(program, tree.loader(own)))];
  return {
    needsLibraryPath: [...node.libraries.keys()].some((name) => !unaided.get(name)?.startsWith(`${home}/`)),
    debianLibraries: new Map(all.filter(([name]) => !node.libraries.has(name))),
  };
}
