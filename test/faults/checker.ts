// Reads a history, and lists every broken promise. Each line starts with the promise's name.

function checkWrites({ calls, final, watched }) {
  const creates = calls.filter(({ op }) => op === 'create');
  const problems = creates
    .filter(({ result }) => result === 'refused')
    .map(({ name }) => `once: ${name} collided with its own first attempt`);
  for (const [dc, revisions] of Object.entries(final)) {
    for (const { name, revision } of creates.filter(({ result }) => result === 'ok')) {
      if (!revisions[name]) problems.push(`durable: ${name} was acknowledged, and DC ${dc} lacks it`);
      else if (revisions[name] !== revision)
        problems.push(`once: ${name} was acknowledged at ${revision}, and DC ${dc} has it from ${revisions[name]}`);
    }
  }
  const counts = new Map(Object.values(final).flatMap((revisions) => Object.keys(revisions).map((name) => [name, 0])));
  for (const name of watched) counts.set(name, counts.get(name) + 1);
  for (const [name, count] of counts) if (count !== 1) problems.push(`watch: ${name} was seen ${count} times`);
  return problems;
}

/**
 * Every value is written once, by a compare-and-set that names the value before it. So the writes that took effect
 * must form one chain, and the history is linearizable exactly if that order agrees with real time.
 */
function checkRegister(name, calls) {
  const reads = calls.filter(({ op, result }) => op === 'read' && result === 'ok');
  const swaps = calls.filter(({ op }) => op === 'cas');
  const seen = new Set(reads.map(({ value }) => value));
  const applied = swaps.filter(({ result, value }) => result === 'ok' || (result === 'unknown' && seen.has(value)));
  const next = new Map(applied.map((swap) => [swap.expected, swap]));
  if (next.size < applied.length) return [`linearizable: two writes to ${name} both replaced one value`];
  const place = new Map([['initial', 0]]);
  for (let swap = next.get('initial'); swap; swap = next.get(swap.value)) place.set(swap.value, place.size);

  // A call takes effect at `at` in the chain. A refused one only shows that the chain had got at least that far.
  const events = [
    ...applied.map((call) => ({
      ...call,
      at: place.get(call.value),
      end: call.result === 'ok' ? call.end : Number.POSITIVE_INFINITY,
    })),
    ...reads.map((call) => ({ ...call, at: place.get(call.value) + 0.5 })),
    ...swaps
      .filter(({ result }) => result === 'refused')
      .map((call) => ({ ...call, at: place.get(call.expected) + 1.25, orLater: true })),
  ];
  const stray = events.find(({ at }) => !(at < place.size));
  if (stray) return [`linearizable: no write to ${name} explains ${JSON.stringify(stray)}`];
  const byEnd = events.toSorted((a, b) => a.end - b.end);
  let reached = { at: 0 };
  let ended = 0;
  for (const event of events.toSorted((a, b) => a.start - b.start)) {
    for (; byEnd[ended].end < event.start; ended++) if (byEnd[ended].at > reached.at) reached = byEnd[ended];
    if (event.at < reached.at && !event.orLater)
      return [`linearizable: on ${name}, ${JSON.stringify(event)} began after ${JSON.stringify(reached)} had ended`];
  }
  return [];
}

function checkLock(holds) {
  const problems = [];
  const byToken = holds.toSorted((a, b) => Number(BigInt(a.token) - BigInt(b.token)));
  if (new Set(holds.map(({ token }) => token)).size < holds.length)
    problems.push('lock: two holders got one fencing token');
  for (const [index, earlier] of byToken.entries()) {
    if (byToken.slice(index + 1).some(({ from }) => from < earlier.asked))
      problems.push(`lock: token ${earlier.token} was asked for after a greater one was given`);
  }
  // An answer that came after its own TTL gave its holder nothing.
  const real = byToken.filter(({ from, until }) => until > from);
  for (const [index, later] of real.slice(1).entries()) {
    const earlier = real[index];
    if (later.from < earlier.until)
      problems.push(
        `lock: ${JSON.stringify(later)} has the greater token, and began before ${JSON.stringify(earlier)} ended`,
      );
  }
  return problems;
}

function checkGuests({ qemus }) {
  const problems = new Set();
  const staying = (qemus[0]?.guests ?? []).filter(({ name }) => name.startsWith('stay'));
  for (const { guests } of qemus) {
    for (const { name, pid } of guests) {
      const twin = guests.find((other) => other.name === name && other.pid !== pid);
      if (twin)
        problems.add(
          `twice: ${name} ran on ${guests
            .filter((each) => each.name === name)
            .map(({ host }) => host)
            .join(' and ')}`,
        );
    }
    for (const { name, pid } of staying)
      if (!guests.some((guest) => guest.pid === pid)) problems.add(`stay: ${name} stopped`);
  }
  return [...problems];
}

function checkAvailability({ calls, faults }) {
  const excused = (call) =>
    faults.some(({ losesQuorum, start, end }) => losesQuorum && call.start < end && call.end > start);
  return calls
    .filter((call) => call.result === 'unknown' && !excused(call))
    .map((call) => `available: ${JSON.stringify(call)}`);
}

export function check(history) {
  const registers = new Set(history.calls.filter(({ op }) => op === 'read').map(({ name }) => name));
  return [
    ...checkWrites(history),
    ...[...registers].flatMap((register) =>
      checkRegister(
        register,
        history.calls.filter(({ name }) => name === register),
      ),
    ),
    ...[...new Set(history.holds.map(({ lock }) => lock))].flatMap((name) =>
      checkLock(history.holds.filter(({ lock }) => lock === name)),
    ),
    ...checkGuests(history),
    ...checkAvailability(history),
  ];
}
