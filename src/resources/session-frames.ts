// A session on a WebSocket. Bytes are binary messages, and all else is JSON in text messages.

import { z } from 'zod';
import { type Problem, WeftError } from './errors.js';
import { problemSchema } from './messages.js';
import { type SessionInput, type SessionOutput, terminalSizeSchema } from './session.js';
import { parseJson, validate } from './validation.js';

export type Frame = string | Uint8Array;

export const MAX_FRAME_BYTES = 2 ** 20;

const inputSchema = z.strictObject({ eof: z.boolean(), resize: terminalSizeSchema }).partial();
const outputSchema = z
  .object({ opened: z.boolean(), eof: z.boolean(), exitCode: z.int(), error: problemSchema })
  .partial();

export function* inputFrames({ data = new Uint8Array(), ...control }: SessionInput): Generator<Frame> {
  for (let at = 0; at < data.length; at += MAX_FRAME_BYTES) yield data.subarray(at, at + MAX_FRAME_BYTES);
  if (control.eof || control.resize) yield JSON.stringify(control);
}

export function readInput(frame: Frame): SessionInput {
  return typeof frame === 'string' ? validate(inputSchema, parseJson(frame, 8)) : { data: frame };
}

/** The first byte of a binary message is 1 for stdout, or for a connection's bytes, and 2 for stderr. */
export function outputFrame({ stdout, stderr, ...control }: SessionOutput & { opened?: true; error?: Problem }): Frame {
  const bytes = stdout ?? stderr;
  if (!bytes) return JSON.stringify(control);
  const frame = new Uint8Array(bytes.length + 1);
  frame.set(bytes, 1);
  frame[0] = stdout ? 1 : 2;
  return frame;
}

/** Throws the error that it holds, if any. */
export function readOutput(frame: Frame): SessionOutput & { opened?: boolean | undefined } {
  if (typeof frame !== 'string') return { [frame[0] === 1 ? 'stdout' : 'stderr']: frame.subarray(1) };
  const { error, ...output } = validate(outputSchema, JSON.parse(frame));
  if (error) throw new WeftError(error);
  return output;
}
