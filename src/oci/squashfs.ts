import { mkdtemp, rmdir } from 'node:fs/promises';
import { WeftError } from '../resources/errors.js';
import { type Child, startChild } from '../runtime/child.js';
import { unlessAborted } from '../runtime/deadline.js';
import type { Attributes } from './layer-entry.js';
import { tame } from './messages.js';
import { END_OF_TAR } from './tar-headers.js';

export type Write = (bytes: Uint8Array) => Promise<void>;

interface SquashfsOptions {
  disk: string;
  root: Attributes;
  mksquashfs: string;
  signal: AbortSignal;
}

/** Makes a squashfs of the tar entries that `produce` writes. */
export async function writeSquashfs(options: SquashfsOptions, produce: (write: Write) => Promise<void>): Promise<void> {
  const { disk, root } = options;
  // lz4, because guests read the disk at every boot and it is never sent anywhere.
  await feed(start('-', ['-tar', '-noappend', '-comp', 'lz4'], options), produce);
  if (root.uid === process.getuid?.() && root.gid === process.getgid?.()) return;

  // With -tar, mksquashfs 4.5 gives / to whoever runs it. When it appends a folder, it heeds -root-uid.
  const empty = await mkdtemp(`${disk}.`);
  await feed(start(empty, ['-no-recovery'], options), async () => {});
  await rmdir(empty);
}

function start(source: string, flags: readonly string[], { disk, root, mksquashfs, signal }: SquashfsOptions): Child {
  const settings = Object.entries({
    '-mem': '256M',
    '-root-mode': root.mode.toString(8),
    '-root-uid': root.uid,
    '-root-gid': root.gid,
    '-root-time': root.mtimeSeconds,
  });
  // With -tar, the search for duplicates in mksquashfs 4.5.1 silently gives some files the wrong last bytes.
  const common = ['-no-duplicates', '-no-exports', '-quiet', '-no-progress', '-exit-on-error'];
  return startChild([mksquashfs, source, disk, ...flags, ...common, ...settings.flat().map(String)], { signal });
}

async function feed(child: Child, produce: (write: Write) => Promise<void>): Promise<void> {
  const failure = (complaint = 'it ended early'): Error =>
    new WeftError('environment', `mksquashfs failed: ${tame(complaint.slice(-160))}`);
  const gone = new AbortController();
  child.stdout.resume();
  child.ended.then(
    (complaint) => gone.abort(failure(complaint)),
    (error) => gone.abort(error),
  );
  try {
    await produce(async (bytes) => {
      gone.signal.throwIfAborted();
      if (bytes.length === 0 || child.stdin.write(bytes)) return;
      await unlessAborted(new Promise((resolve) => child.stdin.once('drain', resolve)), gone.signal);
    });
    child.stdin.end(END_OF_TAR);
    const complaint = await child.ended;
    if (complaint !== undefined) throw failure(complaint);
  } finally {
    child.kill();
    await child.ended;
  }
}
