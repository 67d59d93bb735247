// Errors as OpenAI's clients expect them.

import { z } from 'zod';
import type { WeftError } from '../resources/errors.js';
import { jsonOf } from '../serving/json-source.js';
import { refusalHeaders } from '../serving/refusals.js';

/** A model takes its time to start, and OpenAI's clients try only twice more. */
export const RETRY_AFTER_SECONDS = 10;

/** Where OpenAI has a code of its own. */
const CODES: Record<string, string> = { unauthenticated: 'invalid_api_key', rate_limited: 'rate_limit_exceeded' };
const TYPES: Record<number, string> = { 401: 'authentication_error', 403: 'permission_error', 429: 'rate_limit_error' };

const wellFormed = z.object({ error: z.object({ message: z.string() }) });
/** As older vLLM, FastAPI and Ollama put it. */
const otherwise = z.object({ message: z.unknown(), detail: z.unknown(), error: z.unknown() }).partial();

function errorBody(status: number, message: string, code: string, param: string | null = null): string {
  const type = TYPES[status] ?? (status < 500 ? 'invalid_request_error' : 'server_error');
  return JSON.stringify({ error: { message, type, param, code } });
}

export function refusalOf(error: WeftError): { status: number; headers: string[]; body: string } {
  const status = error.status === 422 ? 400 : error.status;
  const param = error.errors[0]?.field;
  const code = error.code === 'not_found' && param === 'model' ? 'model_not_found' : (CODES[error.code] ?? error.code);
  const isStarting = error.code === 'no_replica' || error.code === 'model_unavailable';
  const headers = refusalHeaders(error, isStarting ? RETRY_AFTER_SECONDS : undefined);
  if (error.code === 'loop_detected') headers.push('x-should-retry', 'false');
  return { status, headers, body: errorBody(status, error.message, code, param) };
}

/** An engine's error as it is, if it has OpenAI's shape, and otherwise put into that. */
export function asOpenAiError(status: number, text: string): string {
  const json = jsonOf(text);
  if (wellFormed.safeParse(json).success) return text;
  const { message, detail, error } = otherwise.safeParse(json).data ?? {};
  const said = [message, detail, error].find((each) => typeof each === 'string') ?? text.trim();
  return errorBody(status, said.slice(0, 2000) || `the model answered ${status}`, 'model_error');
}
