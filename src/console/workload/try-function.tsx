import type { VNode } from 'preact';
import { useState } from 'preact/hooks';
import { REQUEST_ID_HEADER } from '../../resources/call-headers.js';
import type { FunctionRecord } from '../../resources/function.js';
import { plain } from '../../resources/plain-text.js';
import { textOf } from '../data/background.js';
import { useApi } from '../data/context.js';
import { Card, Output } from '../parts/pieces.js';
import { Empty, Failure } from '../parts/states.js';
import { useCall } from './call.js';

const METHODS = ['GET', 'POST', 'PUT', 'PATCH', 'DELETE'];
type Sent = { body?: string; headers: Record<string, string> };

const MOST_CHARACTERS = 200_000;

function headOf({ type, status, headers }: Response, ms: number): string {
  if (type === 'opaqueredirect') return 'It answered with a redirect, which the console does not follow.';
  const parts = [
    `Status ${status} after ${Math.round(ms)} ms`,
    headers.get('content-type'),
    headers.get(REQUEST_ID_HEADER),
  ];
  return plain(parts.filter(Boolean).join(' · '));
}

function typeOf(body: string): string {
  try {
    JSON.parse(body);
    return 'application/json';
  } catch {
    return 'text/plain';
  }
}

export function TryFunction({ record: { project, name, spec } }: { record: FunctionRecord }): VNode {
  const api = useApi();
  const { running, error, start, stop } = useCall();
  const [request, setRequest] = useState({ method: 'GET', path: spec.path, body: '' });
  const [answer, setAnswer] = useState<{ head: string; text: string }>();
  const { method, path, body } = request;
  const send = async (signal: AbortSignal): Promise<void> => {
    const prefix = `/fn/${project}/${name}/`;
    const url = new URL(prefix + path.replace(/^\//, ''), location.origin);
    setAnswer(undefined);
    // The path that is offered comes from the spec, which another member may have written.
    if (!url.pathname.startsWith(prefix)) throw new Error('the path leads out of the function');
    const sent: Sent = method === 'GET' ? { headers: {} } : { body, headers: { 'content-type': typeOf(body) } };
    const startedAt = performance.now();
    const response = await api.deliver(url.pathname + url.search, { method, signal, ...sent });
    const head = headOf(response, performance.now() - startedAt);
    let text = '';
    setAnswer({ head, text });
    for await (const more of textOf(response)) {
      text += more;
      setAnswer({ head, text: plain(text.slice(0, MOST_CHARACTERS)) });
      if (text.length > MOST_CHARACTERS) throw new Error('the answer is too long to show, and was cut off');
    }
  };
  const submit = (event: SubmitEvent): void => {
    event.preventDefault();
    start(send);
  };
  if (spec.protocol === 'grpc')
    return (
      <Card title="Try it">
        <Empty>A browser cannot speak gRPC. Call it with grpcurl.</Empty>
      </Card>
    );
  return (
    <Card title="Try it">
      <form class="asking" onSubmit={submit}>
        <select
          aria-label="Method"
          value={method}
          onChange={({ currentTarget }) => setRequest({ ...request, method: currentTarget.value })}
        >
          {METHODS.map((each) => (
            <option key={each}>{each}</option>
          ))}
        </select>
        <input
          type="text"
          aria-label="Path"
          value={path}
          onInput={({ currentTarget }) => setRequest({ ...request, path: currentTarget.value })}
        />
        <button type="submit" class="primary" aria-disabled={running}>
          Send
        </button>
        {running && (
          <button type="button" onClick={stop}>
            Stop
          </button>
        )}
        {method !== 'GET' && (
          <textarea
            aria-label="Body"
            placeholder="Body"
            rows={3}
            value={body}
            onInput={({ currentTarget }) => setRequest({ ...request, body: currentTarget.value })}
          />
        )}
      </form>
      <p class="muted" role="status">
        {answer?.head ?? (running ? 'Waiting. A function at zero has to start first.' : 'The answer is shown as text.')}
      </p>
      {answer?.text && <Output label="Answer">{answer.text}</Output>}
      {error !== undefined && <Failure error={error} />}
    </Card>
  );
}
