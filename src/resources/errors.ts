/** Every error code, with its HTTP status. Codes are public and never change their meaning. */
const errorStatuses = {
  bad_request: 400,
  invalid_json: 400,
  unauthenticated: 401,
  forbidden: 403,
  not_found: 404,
  method_not_allowed: 405,
  in_use: 409,
  conflict: 409,
  lock_held: 409,
  lease_lost: 409,
  revision_gone: 410,
  /** The version that a call names no longer serves. */
  version_gone: 410,
  /** A stored call that was called off, or whose function was deleted. */
  cancelled: 410,
  precondition_failed: 412,
  too_large: 413,
  invalid: 422,
  unplaceable: 422,
  quota_exceeded: 422,
  idempotency_key_reused: 422,
  too_many_requests: 429,
  rate_limited: 429,
  queue_full: 429,
  internal: 500,
  /** Something on this machine: a missing program, a port in use, a file that cannot be read. */
  environment: 500,
  host_unreachable: 502,
  registry_unreachable: 502,
  /** The replica broke the call off, or did not speak HTTP. */
  function_failed: 502,
  /** A stored call that has used up its attempts. */
  given_up: 502,
  /** An engine, a provider or a peer broke the call off, or refused the key that it was sent. */
  model_failed: 502,
  /** No replica took the call in time. */
  no_replica: 503,
  /** An external model or a peer's that is withdrawn. */
  model_unavailable: 503,
  unavailable: 503,
  no_quorum: 503,
  /** A write whose fate is not known. */
  maybe_applied: 503,
  function_timeout: 504,
  model_timeout: 504,
  store_full: 507,
  loop_detected: 508,
} as const;

export type ErrorCode = keyof typeof errorStatuses;

export interface FieldError {
  /** A path into the input, such as `spec.ports[0]`. */
  field: string;
  message: string;
}

/** An RFC 9457 problem. */
export interface Problem {
  title: string;
  status: number;
  code: string;
  detail: string;
  errors?: FieldError[];
}

/** The one error that Weft throws on purpose. Its message is written for the user; test `code`. */
export class WeftError extends Error {
  override readonly name = 'WeftError';
  /** A newer server may send a code that this version does not list. */
  readonly code: ErrorCode | (string & {});
  readonly status: number;
  readonly errors: FieldError[];

  constructor(code: ErrorCode | Problem, message = '', errors: FieldError[] = []) {
    super(typeof code === 'string' ? message : code.detail);
    this.code = typeof code === 'string' ? code : code.code;
    this.status = typeof code === 'string' ? errorStatuses[code] : code.status;
    this.errors = typeof code === 'string' ? errors : (code.errors ?? []);
  }

  toProblem(): Problem {
    const { status, code, message: detail, errors } = this;
    return { title: code.replaceAll('_', ' '), status, code, detail, ...(errors.length > 0 && { errors }) };
  }
}

export function invalidField(field: string, message: string): WeftError {
  return new WeftError('invalid', `${field}: ${message}`, [{ field, message }]);
}

export function messageOf(error: unknown): string {
  if (error instanceof AggregateError && !error.message) return error.errors.map(messageOf).join('; ');
  return error instanceof Error ? error.message : String(error);
}

/** The `code` of a WeftError or of one of Node's system errors. */
export function codeOf(error: unknown): unknown {
  return error instanceof Error && 'code' in error ? error.code : undefined;
}

/** Shows untrusted text inside a message: quoted, escaped and short. */
export function quote(text: string): string {
  return JSON.stringify(text.length > 80 ? `${text.slice(0, 80)}…` : text);
}

/** "a, b, c and 4 more". */
export function listSome(items: readonly string[], most = 5): string {
  const rest = items.length - most;
  return items.slice(0, most).join(', ') + (rest > 0 ? ` and ${rest} more` : '');
}
