/** Runs `work` with a signal that also aborts after `ms`. Once it has aborted, any failure is given as its reason. */
export async function withDeadline<Result>(
  outer: AbortSignal,
  ms: number,
  late: Error,
  work: (signal: AbortSignal) => Promise<Result>,
): Promise<Result> {
  outer.throwIfAborted();
  const abort = new AbortController();
  const follow = (): void => abort.abort(outer.reason);
  const timer = setTimeout(() => abort.abort(late), ms);
  outer.addEventListener('abort', follow);
  try {
    return await work(abort.signal);
  } catch (error) {
    abort.signal.throwIfAborted();
    throw error;
  } finally {
    clearTimeout(timer);
    outer.removeEventListener('abort', follow);
  }
}

/** Stops waiting for `promise` when `signal` aborts. What is behind the promise goes on. */
export function unlessAborted<Result>(promise: Promise<Result>, signal: AbortSignal): Promise<Result> {
  return new Promise((resolve, reject) => {
    const leave = (): void => reject(signal.reason);
    if (signal.aborted) leave();
    signal.addEventListener('abort', leave);
    promise.then(resolve, reject).finally(() => signal.removeEventListener('abort', leave));
  });
}
