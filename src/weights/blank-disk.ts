// An ext4 disk whose files have their blocks, but no content yet. Downloads then go straight to their place, so weights
// are never on a host twice, and no copy delays the boot. Only the host writes such a disk, so it may read it too.

import { truncate, writeFile } from 'node:fs/promises';
import { posix } from 'node:path';
import { WeftError } from '../resources/errors.js';
import { totalBytes } from '../resources/weights.js';
import { runProgram } from '../runtime/processes.js';

const BLOCK = 4096;
const TIMEOUT_MS = 600_000;

export interface DiskTools {
  mke2fs: string;
  debugfs: string;
}

/** A stretch of a file on its disk. */
type Run = [diskOffset: number, bytes: number];

interface Extent {
  logical: number;
  physical: number;
  blocks: number;
  /** Until then it reads as zeros, whatever is in its blocks. */
  written: boolean;
}

/** Reads what debugfs printed for each `dump_extents`. */
function extentsIn(output: string): Extent[][] {
  return output
    .split(/^debugfs: dump_extents .*$/m)
    .slice(1)
    .map((dump) =>
      [...dump.matchAll(/^ *\d+\/ *\d+ +\d+\/ *\d+ +(\d+) - +\d+ +(\d+) - +\d+ +(\d+) *(Uninit)?$/gm)].map(
        ([, logical, physical, blocks, flag]) => ({
          logical: Number(logical),
          physical: Number(physical),
          blocks: Number(blocks),
          written: !flag,
        }),
      ),
    );
}

function runsOf(extents: readonly Extent[]): Run[] {
  const runs: Run[] = [];
  for (const { physical, blocks } of extents) {
    const last = runs.at(-1);
    if (last && last[0] + last[1] === physical * BLOCK) last[1] += blocks * BLOCK;
    else runs.push([physical * BLOCK, blocks * BLOCK]);
  }
  return runs;
}

function foldersOf(paths: readonly string[]): string[] {
  const above = (path: string): string[] =>
    path.includes('/') ? [...above(posix.dirname(path)), posix.dirname(path)] : [];
  return [...new Set(paths.flatMap(above))];
}

/** About what a disk takes beyond its files' content: the file system's tables, and a block for each file and folder. */
export function overheadOf(files: readonly { path: string }[]): number {
  return (64 + files.length + foldersOf(files.map(({ path }) => path)).length) * BLOCK;
}

/** Makes the sparse disk, and returns where each of `files` lies on it. Their paths must have passed `isSafePath`. */
export async function makeBlankDisk(
  disk: string,
  files: readonly { path: string; bytes: number }[],
  tools: DiskTools,
  signal: AbortSignal,
): Promise<Run[][]> {
  const options = {
    signal,
    timeoutMs: TIMEOUT_MS,
    env: { PATH: process.env.PATH, LC_ALL: 'C', DEBUGFS_PAGER: '__none__' },
  };
  const debugfs = (script: readonly string[]): Promise<string> =>
    runProgram([tools.debugfs, '-w', '-f', '-', disk], { ...options, input: `${script.join('\n')}\n` });
  const folders = foldersOf(files.map(({ path }) => path));
  const inodes = files.length + folders.length + 64;
  await writeFile(disk, '', { mode: 0o600 });
  await truncate(disk, (Math.ceil((totalBytes(files) * 1.002) / BLOCK) + 4 * inodes + 1024) * BLOCK);
  await runProgram(
    [
      ...[tools.mke2fs, '-q', '-F', '-t', 'ext4', '-b', String(BLOCK), '-m', '0', '-N', String(inodes)],
      ...['-O', '^has_journal,^resize_inode,^inline_data,sparse_super2'],
      ...['-E', 'nodiscard,root_owner=0:0,lazy_itable_init=1,num_backup_sb=0,packed_meta_blocks=1', disk],
    ],
    options,
  );

  const dumps = files.map(({ path }) => `dump_extents -l "/${path}"`);
  const allotted = extentsIn(
    await debugfs([
      'rmdir /lost+found',
      ...folders.flatMap((path) => [`mkdir "/${path}"`, `set_inode_field "/${path}" mode 040555`]),
      ...files.flatMap(({ path, bytes }) => [
        `cd "${posix.dirname(`/${path}`)}"`,
        `write /dev/null "${posix.basename(path)}"`,
        ...(bytes > 0 ? [`fallocate "/${path}" 0 ${Math.ceil(bytes / BLOCK) - 1}`] : []),
        `set_inode_field "/${path}" size ${bytes}`,
        `set_inode_field "/${path}" mode 0100444`,
      ]),
      ...dumps,
    ]),
  );
  const markWritten = files.flatMap(({ path }, index) => [
    `extent_open "/${path}"`,
    ...(allotted[index] ?? []).flatMap(({ logical, blocks, physical }) => [
      `goto_block ${logical}`,
      `replace_node ${logical} ${blocks} ${physical}`,
    ]),
    'extent_close',
  ]);
  const final = extentsIn(await debugfs([...markWritten, ...dumps]));
  // debugfs exits with 0 whatever has failed.
  return files.map(({ path, bytes }, index) => {
    const extents = final[index] ?? [];
    const blocks = extents.reduce((end, each) => (each.written && each.logical === end ? end + each.blocks : -1), 0);
    if (blocks !== Math.ceil(bytes / BLOCK))
      throw new WeftError('environment', `debugfs did not make room for ${path} on the disk of weights`);
    return runsOf(extents);
  });
}
