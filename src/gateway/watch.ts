import { changesTo } from '../raft-view/history.js';
import type { View } from '../raft-view/view.js';
import { WeftError } from '../resources/errors.js';
import type { Plural } from '../resources/kinds.js';
import { publicRecord, type Tables } from '../resources/stored.js';
import type { Streamed } from './operation.js';

export const KEEPALIVE_MS = 2000;

/** It carries the position, so that a quiet watch does not age out of the history. */
export function keepaliveAt(revision: number): string {
  return `: keepalive ${revision}\nid: ${revision}\n\n`;
}

/** Where a watch begins: now, or after the event `lastEventId`, once the view has it. */
export async function resumePoint(
  view: View,
  lastEventId: string | undefined,
): Promise<{ revision: number; index: number | undefined }> {
  const [revision = view.revision, index] = lastEventId?.split('.').map(Number) ?? [];
  if (!(await view.reach(revision, 1000)))
    throw new WeftError('unavailable', `this appliance has not reached revision ${revision} yet`);
  return { revision, index };
}

/**
 * Server-sent events for the rows that `selects` accepts. An event's id is its revision, or REVISION.N when more
 * events of that revision follow, so a watch resumes exactly, in any DC.
 */
export async function watch<P extends Plural>(
  view: View,
  plural: P,
  selects: (row: Tables[P]) => boolean,
  lastEventId: string | undefined,
): Promise<Streamed> {
  const { revision: from, index: position } = await resumePoint(view, lastEventId);
  let cursor = position === undefined ? from : from - 1;
  if (cursor < view.history.floor) {
    throw new WeftError(
      'revision_gone',
      `revision ${from} is too old to resume from: list again, and watch from the list's revision`,
    );
  }

  const eventsOf = (revision: number): string => {
    const commit = view.history.at(revision);
    const events = (commit ? changesTo(plural, commit) : []).flatMap(({ before, after }, index) => {
      if (revision === from && position !== undefined && index <= position) return [];
      if (after && selects(after.row)) return [{ index, type: 'put', row: after.row }];
      // A record that no longer matches is gone, as far as this watcher is concerned.
      return before && selects(before.row) ? [{ index, type: 'delete', row: before.row }] : [];
    });
    const lines = events.map(({ index, type, row }, order) => {
      const id = order === events.length - 1 ? revision : `${revision}.${index}`;
      return `event: ${type}\nid: ${id}\ndata: ${JSON.stringify(publicRecord(row, String(revision)))}\n\n`;
    });
    return lines.join('');
  };

  // The watcher holds only a cursor into the shared history. One that falls off its end is cut, and gets 410 next.
  async function* stream(signal: AbortSignal): AsyncGenerator<string> {
    const wasFresh = view.fresh;
    const keepalive = (): string => (cursor < from ? ': keepalive\n\n' : keepaliveAt(cursor));
    let quietSince = performance.now();
    yield keepalive();
    while (!signal.aborted && cursor >= view.history.floor && view.fresh === wasFresh) {
      let text = '';
      if (cursor < view.revision) text = eventsOf(++cursor);
      else await view.reach(cursor + 1, 500, signal);
      if (!text && performance.now() - quietSince >= KEEPALIVE_MS) text = keepalive();
      if (!text) continue;
      quietSince = performance.now();
      yield text;
    }
  }
  return { contentType: 'text/event-stream', open: async (signal) => stream(signal) };
}
