import { expect, it } from 'vitest';
import { Life } from '../src/serving/life.js';

it('calls a call off as an AbortController does', () => {
  const [first, second] = [new Error('first'), new Error('second')];
  const play = (controller, signal) => {
    const seen = [];
    const note = (name) => () => seen.push([name, signal.aborted, signal.reason]);
    const [removed, removedMeanwhile] = [note('removed'), note('removed meanwhile')];
    const remover = () => signal.removeEventListener('abort', removedMeanwhile);
    for (const each of [note('a'), removed, remover, removedMeanwhile, note('b')])
      signal.addEventListener('abort', each);
    signal.removeEventListener('abort', removed);
    signal.throwIfAborted();
    note('before')();
    controller.abort(first);
    signal.addEventListener('abort', note('late'));
    controller.abort(second);
    expect(() => signal.throwIfAborted()).toThrow(first);
    return seen;
  };
  const [real, light, withSignal] = [new AbortController(), new Life(), new Life()];
  const expected = play(real, real.signal);
  expect(play(light, light)).toEqual(expected);
  expect(play(withSignal, withSignal.signal)).toEqual(expected);
  expect(light.signal.reason).toBe(first);
});
