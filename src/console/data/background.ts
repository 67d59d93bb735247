import { useEffect, useState } from 'preact/hooks';

/** Returns early, without an error, when `signal` aborts. */
export function pause(ms: number, signal: AbortSignal): Promise<void> {
  return new Promise((resolve) => {
    const wake = (): void => {
      clearTimeout(timer);
      signal.removeEventListener('abort', wake);
      resolve();
    };
    const timer = setTimeout(wake, signal.aborted ? 0 : ms);
    signal.addEventListener('abort', wake);
  });
}

/**
 * Runs `work` while its part is shown and the tab is visible, anew when `inputs` change. A browser has six connections
 * to a gateway for all its tabs, so hidden ones must hold none.
 */
export function useWhileVisible(work: (signal: AbortSignal) => Promise<void>, inputs: readonly unknown[]): void {
  const [visible, setVisible] = useState(!document.hidden);
  useEffect(() => {
    const look = (): void => setVisible(!document.hidden);
    document.addEventListener('visibilitychange', look);
    return () => document.removeEventListener('visibilitychange', look);
  }, []);
  useEffect(() => {
    const stop = new AbortController();
    if (visible) void work(stop.signal);
    return () => stop.abort();
  }, [visible, ...inputs]);
}

/** The text of a body as it comes. It throws after `silenceMs` without any. */
export async function* textOf({ body }: Response, silenceMs?: number): AsyncGenerator<string> {
  const reader = body?.getReader();
  const decoder = new TextDecoder();
  let timer: number | undefined;
  try {
    while (reader) {
      const { done, value } = await new Promise<ReadableStreamReadResult<Uint8Array>>((resolve, reject) => {
        if (silenceMs) timer = setTimeout(() => reject(new Error('the gateway has gone silent')), silenceMs);
        reader.read().then(resolve, reject);
      });
      clearTimeout(timer);
      if (done) return;
      yield decoder.decode(value, { stream: true });
    }
  } finally {
    clearTimeout(timer);
    reader?.cancel().catch(() => {});
  }
}
