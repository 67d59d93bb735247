import { useEffect, useState } from 'preact/hooks';

/** One call at a time. It is called off by `stop`, and when its part leaves the page. */
export function useCall(): {
  running: boolean;
  error: unknown;
  stop(): void;
  start(work: (signal: AbortSignal) => Promise<void>): void;
} {
  const [{ call, error }, setState] = useState<{ call?: AbortController; error?: unknown }>({});
  useEffect(() => () => call?.abort(), [call]);
  const start = (work: (signal: AbortSignal) => Promise<void>): void => {
    if (call) return;
    const started = new AbortController();
    setState({ call: started });
    work(started.signal).then(
      () => setState({}),
      (failure) => setState({ error: started.signal.aborted ? undefined : failure }),
    );
  };
  return { running: call !== undefined, error, start, stop: () => call?.abort() };
}
