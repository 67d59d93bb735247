// Makes a thread hang when the agent's does. It would otherwise go on answering for an agent that can do nothing, and
// callers would not turn to another appliance.

const BEAT_EVERY_MS = 100;
const CHECKS_UNTIL_HUNG = 8;

export interface Pulse {
  /** One shared counter, which moves for as long as the agent's own thread does. */
  beats: Int32Array;
  hungAfterMs: number;
}

/** On the agent's thread. Stop it only when the other has ended. */
export function startPulse(hungAfterMs: number): { pulse: Pulse; stop(): void } {
  const beats = new Int32Array(new SharedArrayBuffer(4));
  const timer = setInterval(() => {
    Atomics.add(beats, 0, 1);
    Atomics.notify(beats, 0);
  }, BEAT_EVERY_MS).unref();
  return { pulse: { beats, hungAfterMs }, stop: () => clearInterval(timer) };
}

/** On the other thread. */
export function hangWithAgent({ beats, hungAfterMs }: Pulse): void {
  let last = Atomics.load(beats, 0);
  let missed = 0;
  setInterval(() => {
    const now = Atomics.load(beats, 0);
    missed = now === last ? missed + 1 : 0;
    last = now;
    if (missed >= CHECKS_UNTIL_HUNG) Atomics.wait(beats, 0, last);
  }, hungAfterMs / CHECKS_UNTIL_HUNG);
}
