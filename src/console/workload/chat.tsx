import { createParser } from 'eventsource-parser';
import type { VNode } from 'preact';
import { useState } from 'preact/hooks';
import { z } from 'zod';
import type { Model } from '../../resources/model.js';
import { plain } from '../../resources/plain-text.js';
import { textOf } from '../data/background.js';
import { useApi } from '../data/context.js';
import { Card } from '../parts/pieces.js';
import { Empty, Failure } from '../parts/states.js';
import { useCall } from './call.js';

const MOST_CHARACTERS = 200_000;

interface Message {
  role: 'user' | 'assistant';
  content: string;
}

const said = z.object({ content: z.string().nullish() }).optional();
const chunkSchema = z.object({
  error: z.object({ message: z.string() }).nullish(),
  choices: z.array(z.object({ delta: said, message: said })).nullish(),
});

/** Of one event, or of a whole answer. It throws the model's own error. */
function contentOf(json: string): string {
  const { error, choices } = chunkSchema.parse(JSON.parse(json));
  if (error) throw new Error(error.message);
  return (choices?.[0]?.delta ?? choices?.[0]?.message)?.content ?? '';
}

async function* piecesOf(response: Response): AsyncGenerator<string> {
  if (!response.headers.get('content-type')?.startsWith('text/event-stream'))
    return yield contentOf(await response.text());
  const events: string[] = [];
  const parser = createParser({ onEvent: ({ data }) => void events.push(data) });
  for await (const text of textOf(response)) {
    parser.feed(text);
    for (const data of events.splice(0)) if (data !== '[DONE]') yield contentOf(data);
  }
}

export function Chat({ record: { project, name, spec } }: { record: Model }): VNode {
  const api = useApi();
  const { running, error, start, stop } = useCall();
  const [messages, setMessages] = useState<Message[]>([]);
  const [draft, setDraft] = useState('');
  const send = async (signal: AbortSignal): Promise<void> => {
    const asked: Message[] = [...messages, { role: 'user', content: draft }];
    const body = JSON.stringify({ model: `${project}/${name}`, messages: asked, stream: true });
    let content = '';
    setMessages(asked);
    setDraft('');
    try {
      const headers = { 'content-type': 'application/json' };
      for await (const piece of piecesOf(
        await api.deliver('/v1/chat/completions', { method: 'POST', headers, body, signal }),
      )) {
        content += piece;
        if (content) setMessages([...asked, { role: 'assistant', content }]);
        if (content.length > MOST_CHARACTERS) throw new Error('the answer is too long to show, and was cut off');
      }
      if (!content) throw new Error('the model answered with no text');
    } finally {
      // What got no answer goes back into the box.
      if (!content) setMessages(messages);
      if (!content) setDraft((typed) => typed || draft);
    }
  };
  const submit = (event: SubmitEvent): void => {
    event.preventDefault();
    if (draft.trim()) start(send);
  };
  if (spec.comfyui)
    return (
      <Card title="Chat">
        <Empty>This model makes images, at /v1/images/generations.</Empty>
      </Card>
    );
  const clear = (
    <button type="button" onClick={() => setMessages([])}>
      New chat
    </button>
  );
  return (
    <Card title="Chat" tools={messages.length > 0 && !running && clear}>
      <div class="chat" role="log" aria-label="Conversation" aria-busy={running}>
        {messages.map(({ role, content }, at) => (
          <p key={at} class={role}>
            <b>{role === 'user' ? 'You' : name}</b>
            {plain(content)}
          </p>
        ))}
      </div>
      {running && messages.at(-1)?.role === 'user' && (
        <p class="loading">Waiting. A model at zero has to start first.</p>
      )}
      {error !== undefined && <Failure error={error} />}
      <form class="asking" onSubmit={submit}>
        <input
          type="text"
          aria-label="Message"
          placeholder="Ask it something"
          value={draft}
          onInput={({ currentTarget }) => setDraft(currentTarget.value)}
        />
        <button type="submit" class="primary" aria-disabled={running}>
          Send
        </button>
        {running && (
          <button type="button" onClick={stop}>
            Stop
          </button>
        )}
      </form>
    </Card>
  );
}
