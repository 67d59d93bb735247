// What the records say of hosts that have gone silent.

import type { Draft } from '../raft-view/draft.js';
import { MiB } from '../resources/quantity.js';
import { advance } from './lifecycle.js';

/** A lost DC has tens of thousands of microVMs. To write them at once would stall the leader until it lost its office. */
const MOST_CHANGES = 256;

/** Does one pass's share. The hosts come first, since placement and routing go by them. */
export function markUnknown(draft: Draft, silent: readonly string[]): void {
  const isFull = (): boolean => draft.writes.size >= MOST_CHANGES || draft.bytes >= MiB;
  for (const name of silent) {
    const host = draft.get('hosts', name)?.row;
    if (host?.status.phase !== 'Ready') continue;
    draft.put('hosts', name, { ...host, status: { ...host.status, phase: 'Unknown' } });
    if (isFull()) return;
  }
  for (const name of silent) {
    for (const { id, row } of draft.find('microvms', 'host', name)) {
      if (row.status.phase === 'Unknown') continue;
      draft.put('microvms', id, advance(draft, row));
      if (isFull()) return;
    }
  }
}
