import { createParser } from 'eventsource-parser';
import { useState } from 'preact/hooks';
import { codeOf } from '../../resources/errors.js';
import { collectionPath, type Kind, type RecordOf } from '../../resources/kind.js';
import type { Api } from './api.js';
import { pause, textOf, useWhileVisible } from './background.js';
import { useApi } from './context.js';
import { isRefusal, type Reading } from './polled.js';

/** Gateways send a keepalive every 2 s. */
const SILENCE_MS = 5000;
const SHOW_EVERY_MS = 250;
const RETRY_MS = 1000;

interface Page<Item> {
  items: Item[];
  revision: string;
  next?: string;
}

/** A collection, kept up by a watch that resumes at any gateway. */
class Mirror<Item extends { name: string }> {
  readonly records = new Map<string, Item>();
  position: string | undefined;

  constructor(
    private readonly api: Api,
    private readonly path: string,
    private readonly signal: AbortSignal,
  ) {}

  async list(): Promise<void> {
    const { api, path, signal } = this;
    const page = (after = ''): Promise<Page<Item>> => api.json(`${path}?limit=2000&after=${after}`, { signal });
    const pages = [await page()];
    for (let next = pages[0]?.next; next; next = pages.at(-1)?.next) pages.push(await page(next));
    this.records.clear();
    for (const item of pages.flatMap(({ items }) => items)) this.records.set(item.name, item);
    this.position = pages[0]?.revision;
  }

  async watch(onChange: () => void): Promise<void> {
    const headers = { 'last-event-id': this.position ?? '' };
    const response = await this.api.send(`${this.path}?watch=true`, { headers, signal: this.signal });
    onChange();
    const parser = createParser({
      onEvent: ({ event, id, data }) => {
        const record: Item = JSON.parse(data);
        if (event === 'delete') this.records.delete(record.name);
        else this.records.set(record.name, record);
        this.position = id;
        onChange();
      },
      onComment: (comment) => {
        this.position = /^keepalive (\d+)$/.exec(comment)?.[1] ?? this.position;
      },
    });
    // A view that has lost the quorum has no news, so a better gateway is looked for soon.
    const until = response.headers.has('weft-stale') ? Date.now() + RETRY_MS : Number.POSITIVE_INFINITY;
    for await (const text of textOf(response, SILENCE_MS)) {
      parser.feed(text);
      if (Date.now() > until) return;
    }
  }
}

/** In order of name. It holds a connection, so a page should have only one. */
export function useLiveList<K extends Kind>(kind: K, project: string): Reading<RecordOf<K>[]> {
  const api = useApi();
  const path = collectionPath(kind, project);
  const [state, setState] = useState<Reading<RecordOf<K>[]> & { path?: string }>({});
  useWhileVisible(
    async (signal) => {
      const mirror = new Mirror<RecordOf<K>>(api, path, signal);
      let isDue = false;
      const show = (): void => {
        isDue = false;
        const data = [...mirror.records.values()].sort((a, b) => (a.name < b.name ? -1 : 1));
        if (!signal.aborted) setState({ path, data });
      };
      const showSoon = (): void => {
        if (!isDue) setTimeout(show, SHOW_EVERY_MS);
        isDue = true;
      };
      for (let failures = 0; !signal.aborted; await pause(failures > 1 ? RETRY_MS : 100, signal)) {
        try {
          if (mirror.position === undefined) await mirror.list().then(show);
          await mirror.watch(() => {
            failures = 0;
            showSoon();
          });
        } catch (error) {
          if (isRefusal(error)) mirror.position = undefined;
          // A watch that breaks is resumed without a word, unless that fails too.
          if (++failures === 1 || signal.aborted || codeOf(error) === 'revision_gone') continue;
          setState((old) => ({ ...(old.path === path && !isRefusal(error) && old), path, error }));
        }
      }
    },
    [api, path],
  );
  return state.path === path ? state : {};
}
