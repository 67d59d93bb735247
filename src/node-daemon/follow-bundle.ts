import { join } from 'node:path';
import type { Releases } from '../appliance-keeper/releases.js';
import { bundleFiles } from '../resources/bundle.js';
import { messageOf } from '../resources/errors.js';

/** For the answer to whoever brought a new bundle. */
const ANSWER_MS = 500;

/** The bundle has the host's settings too. So the daemon starts anew with each, and one that it refuses is rolled back. */
export async function followBundle(
  releases: Releases,
  stop: AbortSignal,
  runDaemon: (configFile: string, signal: AbortSignal) => Promise<void>,
): Promise<void> {
  while (!stop.aborted) {
    const { bundle } = releases.wanted;
    const outdated = new AbortController();
    const stopListening = releases.changed.listen(() => {
      if (releases.wanted.bundle !== bundle) setTimeout(() => outdated.abort(), ANSWER_MS);
    });
    const signal = AbortSignal.any([stop, outdated.signal]);
    try {
      await runDaemon(join(releases.bundleFolder(bundle), bundleFiles.node), signal);
    } catch (error) {
      if (!signal.aborted && bundle === releases.current.bundle) throw error;
      if (!signal.aborted) await releases.endTrial(`the host cannot run with the new settings: ${messageOf(error)}`);
    } finally {
      stopListening();
    }
  }
}
