// Holds and power budgets: what an admin lays on an AZ, a rack or a host.

import type { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import { invalidField, listSome, quote } from '../resources/errors.js';
import { type Area, describeArea, holdKind, isWithin, phaseAt } from '../resources/hold.js';
import { powerBudgetKind } from '../resources/power-budget.js';
import type { Tables } from '../resources/stored.js';
import { sitesOf } from './occupancy.js';
import { type KindRules, revise } from './revise.js';

/** One that is mistyped would protect nothing. One whose hosts have left since can still be changed. */
function checkArea(state: State, area: Area, old: Area | undefined): void {
  if (old && describeArea(old) === describeArea(area)) return;
  const hosts = state.all('hosts').map(({ row: { name, spec } }) => ({ host: name, az: spec.az, rack: spec.rack }));
  for (const [level, title] of [
    ['host', 'host'],
    ['az', 'AZ'],
    ['rack', 'rack'],
  ] as const) {
    const wanted = area[level];
    const among = level === 'rack' ? hosts.filter(({ az }) => az === area.az) : hosts;
    const known = [...new Set(among.flatMap((each) => each[level] ?? []))].sort();
    if (wanted !== undefined && !known.includes(wanted))
      throw invalidField(
        `spec.${level}`,
        `there is no ${title} ${quote(wanted)}; the ${title}s are: ${listSome(known, 10)}`,
      );
  }
}

export const holdRules: KindRules<Tables['holds']> = {
  admit: (state, incoming, old) => {
    const hold = revise(holdKind, incoming, old);
    checkArea(state, hold.spec, old?.spec);
    return { ...hold, status: { ...hold.status, phase: phaseAt(hold.spec, Date.now()) } };
  },
  usedBy: () => [],
};

export const powerBudgetRules: KindRules<Tables['power-budgets']> = {
  admit: (state, incoming, old) => {
    const budget = revise(powerBudgetKind, incoming, old);
    checkArea(state, budget.spec, old?.spec);
    return budget;
  },
  usedBy: () => [],
};

/** Placement reads the phase and no clock, so a hold ends at one revision in every DC. */
export function endHolds(draft: Draft): void {
  for (const { id, row } of draft.find('holds', 'phase', 'Active'))
    if (phaseAt(row.spec, Date.now()) === 'Ended')
      draft.put('holds', id, { ...row, status: { ...row.status, phase: 'Ended' } });
}

export function withDraw(state: State, budget: Tables['power-budgets']): Tables['power-budgets'] {
  const usedWatts = sitesOf(state).reduce((sum, { info, watts }) => sum + (isWithin(info, budget.spec) ? watts : 0), 0);
  return { ...budget, status: { ...budget.status, usedWatts } };
}
