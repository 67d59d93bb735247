import type { VNode } from 'preact';
import { useLayoutEffect, useRef, useState } from 'preact/hooks';
import { codeOf, messageOf } from '../../resources/errors.js';
import { plain } from '../../resources/plain-text.js';
import { pause, textOf, useWhileVisible } from '../data/background.js';
import { useApi } from '../data/context.js';
import { Card, Output } from '../parts/pieces.js';
import { Empty, Failure, Loading } from '../parts/states.js';

const TAIL_LINES = 1000;
const MOST_CHARACTERS = 200_000;
const RETRY_MS = 2000;
const SHOW_EVERY_MS = 100;

/** Colours are dropped, and a line that was written over shows as it ended. */
function readable(text: string): string {
  // biome-ignore lint/suspicious/noControlCharactersInRegex: it is there to find them
  const lines = text.replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, '').split('\n');
  return plain(lines.map((line) => line.split('\r').findLast(Boolean) ?? '').join('\n'));
}

/** `run` changes whenever there may be a new guest to follow. */
export function Logs({ path, run }: { path: string; run: string }): VNode {
  const api = useApi();
  const [{ text, error, live }, setState] = useState<{ text?: string; error?: unknown; live?: boolean }>({});
  const frame = useRef<HTMLDivElement>(null);
  const atEnd = useRef(true);
  useWhileVisible(
    async (signal) => {
      for (; !signal.aborted; await pause(RETRY_MS, signal)) {
        try {
          const response = await api.send(`${path}/logs?follow=true&tail=${TAIL_LINES}`, { signal });
          let all = '';
          setState((old) => ({ text: old.text ?? '', live: true }));
          for await (const more of textOf(response)) {
            all = (all + more).slice(-MOST_CHARACTERS);
            setState({ text: readable(all), live: true });
            await pause(SHOW_EVERY_MS, signal);
          }
          return setState({ text: readable(all) });
        } catch (failure) {
          if (!signal.aborted) setState((old) => ({ ...old, error: failure, live: false }));
        }
      }
    },
    // A quiet log and a silent gateway look alike, so it moves when the page does.
    [api, api.gateway, path, run],
  );
  // It follows the end, unless the reader has scrolled up.
  const box = frame.current?.querySelector('.output');
  if (box) atEnd.current = box.scrollHeight - box.scrollTop - box.clientHeight < 24;
  useLayoutEffect(() => {
    const shown = frame.current?.querySelector('.output');
    if (shown && atEnd.current) shown.scrollTop = shown.scrollHeight;
  }, [text]);
  const body = (): VNode => {
    if (text) return <Output label="Log">{text}</Output>;
    if (codeOf(error) === 'conflict') return <Empty>No log yet: {plain(messageOf(error))}.</Empty>;
    if (error) return <Failure error={error} />;
    return text === undefined ? <Loading what="the log" /> : <Empty>It has written nothing.</Empty>;
  };
  return (
    <Card
      title="Log"
      tools={<span>{live ? 'following' : text && error ? `interrupted: ${plain(messageOf(error))}` : ''}</span>}
    >
      <div ref={frame}>{body()}</div>
    </Card>
  );
}
