// What a caller is told of an error, whatever the protocol.

import { ERROR_HEADER } from '../resources/call-headers.js';
import { WeftError } from '../resources/errors.js';

export class RateLimited extends WeftError {
  readonly retryAfterSeconds: number;

  constructor(message: string, waitMs: number) {
    super('rate_limited', message);
    this.retryAfterSeconds = Math.ceil(waitMs / 1000);
  }
}

/** Any other error's message is for the log alone. */
export function stated(error: unknown): WeftError {
  return error instanceof WeftError
    ? error
    : new WeftError('internal', 'something went wrong in the appliance; its log has the cause');
}

/** `retryAfterSeconds` is for an error that will pass, and does not know when. */
export function refusalHeaders(error: WeftError, retryAfterSeconds = 1): string[] {
  const headers = [ERROR_HEADER, error.code];
  if (error.status === 401) headers.push('www-authenticate', 'Bearer');
  if (error.status === 429 || error.status === 503)
    headers.push('retry-after', `${error instanceof RateLimited ? error.retryAfterSeconds : retryAfterSeconds}`);
  return headers;
}
