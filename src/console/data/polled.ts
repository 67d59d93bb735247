import { useState } from 'preact/hooks';
import { WeftError } from '../../resources/errors.js';
import { pause, textOf, useWhileVisible } from './background.js';
import { useApi } from './context.js';

const SILENCE_MS = 5000;

/** With both, the data is from before the error. With neither, it is loading. */
export interface Reading<Data> {
  data?: Data | undefined;
  error?: unknown;
}

export interface Polled<Data> extends Reading<Data> {
  /** How old the gateway's view was, if that had lost the quorum. */
  staleSeconds?: number | undefined;
  /** When the data was read. */
  at?: number | undefined;
  refresh(): void;
}

/** A refusal is about the thing itself: it is gone, or the grant is. What was read before must not stay. */
export function isRefusal(error: unknown): boolean {
  return error instanceof WeftError && error.status < 500 && error.status !== 429;
}

/** `always` is for what changes without a new revision. Anything else is read again only after one. */
export function usePolled<Data>(path: string | undefined, everyMs: number, when?: 'always'): Polled<Data> {
  const api = useApi();
  const [state, setState] = useState<Omit<Polled<Data>, 'refresh'> & { path?: string }>({});
  const [round, setRound] = useState(0);
  useWhileVisible(
    async (signal) => {
      for (let readAt = -1; path !== undefined && !signal.aborted; await pause(everyMs, signal)) {
        if (!when && readAt >= api.revision) continue;
        try {
          const response = await api.send(path, { signal });
          let text = '';
          for await (const more of textOf(response, SILENCE_MS)) text += more;
          const stale = response.headers.get('weft-stale');
          readAt = Number(response.headers.get('weft-revision') ?? Number.POSITIVE_INFINITY);
          const staleSeconds = stale === null ? undefined : Number(stale);
          if (!signal.aborted) setState({ path, data: JSON.parse(text), staleSeconds, at: Date.now() });
        } catch (error) {
          readAt = -1;
          if (!signal.aborted) setState((old) => ({ ...(old.path === path && !isRefusal(error) && old), path, error }));
        }
      }
    },
    [api, path, round],
  );
  return { ...(state.path === path && state), refresh: () => setRound((old) => old + 1) };
}
