// Turns what happens to the cluster into changes of the zone. Most commits make none.
import { isDeepStrictEqual } from 'node:util';
import { type Change, changesTo } from '../raft-view/history.js';
import type { Entry } from '../raft-view/state.js';
import type { View } from '../raft-view/view.js';
import { hasDnsName, type Tables } from '../resources/stored.js';
import type { ZoneChange } from './authority.js';
import type { Place } from './microvm-names.js';

function addressOf(host: Tables['hosts']): string | undefined {
  return host.status.address;
}

function placeOf(vm: Tables['microvms']): Place | undefined {
  const { claim } = vm.internal;
  return hasDnsName(vm) ? { host: claim?.host, ports: claim?.ports ?? [] } : undefined;
}

type Reader<Row, Value> = (row: Row) => Value | undefined;

function present<Row, Value>(entries: Entry<Row>[], read: Reader<Row, Value>): [string, Value][] {
  return entries.flatMap(({ id, row }) => {
    const value = read(row);
    return value === undefined ? [] : [[id, value]];
  });
}

function changed<Row, Value>(changes: Change<Row>[], read: Reader<Row, Value>): [string, Value | undefined][] {
  return changes.flatMap(({ id, before, after }) => {
    const value = after && read(after.row);
    return isDeepStrictEqual(value, before && read(before.row)) ? [] : [[id, value]];
  });
}

/** Gives all the names once the view has been up to date, and then their changes. Returns the way to stop. */
export function feedNames(view: View, give: (change: ZoneChange) => void): () => void {
  let begun = false;
  const giveAll = (): void => {
    begun = view.synced;
    if (!begun) return;
    const hosts = present(view.all('hosts'), addressOf);
    give({ kind: 'all-names', hosts, microVms: present(view.all('microvms'), placeOf) });
  };
  giveAll();
  const stops = [
    view.confirmed.listen(() => begun || giveAll()),
    view.changed.listen((commit) => {
      if (!commit || !begun) return giveAll();
      const hosts = changed(changesTo('hosts', commit), addressOf);
      const microVms = changed(changesTo('microvms', commit), placeOf);
      if (hosts.length + microVms.length > 0) give({ kind: 'names', hosts, microVms });
    }),
  ];
  return () => {
    for (const stop of stops) stop();
  };
}
