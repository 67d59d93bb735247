// The gateway's own OpenAPI file, for reading.

import type { VNode } from 'preact';
import { useState } from 'preact/hooks';
import { usePolled } from '../data/polled.js';
import { Card, PageHead, Search } from '../parts/pieces.js';
import { Empty, Loaded } from '../parts/states.js';
import { FieldLine, Fields, type Named, type Schema, Unfolding } from './schema.js';

const FILE = '/api/v1/openapi.json';

type Content = Record<string, { schema?: Schema }>;

interface Operation {
  operationId: string;
  tags: string[];
  summary: string;
  description?: string;
  parameters?: { name: string; in: string; required?: boolean; description?: string; schema: Schema }[];
  requestBody?: { content: Content };
  responses: Record<string, { description: string; content?: Content }>;
}

interface Document {
  info: { description: string };
  paths: Record<string, Record<string, Operation>>;
  components: { schemas: Named };
}

type Route = Operation & { method: string; path: string };

function Bodies({ content = {}, named }: { content: Content | undefined; named: Named }): VNode {
  return (
    <>
      {Object.entries(content).map(([type, { schema = {} }]) => (
        <div key={type}>
          <code class="muted">{type}</code>
          <Fields schema={schema} named={named} />
        </div>
      ))}
    </>
  );
}

function Details({ route, named }: { route: Route; named: Named }): VNode {
  const { operationId, description, parameters = [], requestBody, responses } = route;
  return (
    <div class="operation">
      <p>
        {description} Its operation id is <code>{operationId}</code>.
      </p>
      {Object.entries({ query: 'Query', header: 'Headers' }).map(([place, title]) => {
        const own = parameters.filter((each) => each.in === place);
        return (
          own.length > 0 && (
            <div key={place}>
              <h3>{title}</h3>
              <ul class="schema">
                {own.map(({ name, schema, required = false, description: note }) => (
                  <FieldLine key={name} name={name} schema={schema} required={required} named={named} note={note} />
                ))}
              </ul>
            </div>
          )
        );
      })}
      {requestBody && <h3>Body</h3>}
      <Bodies content={requestBody?.content} named={named} />
      <h3>Answers</h3>
      {Object.entries(responses).map(([status, { description: meaning, content }]) => {
        const line = `${status === 'default' ? 'Otherwise' : status}: ${meaning}`;
        if (!content) return <p key={status}>{line}</p>;
        return (
          <Unfolding key={status} summary={line}>
            {() => <Bodies content={content} named={named} />}
          </Unfolding>
        );
      })}
    </div>
  );
}

function Routes({ document: { paths, components }, filter }: { document: Document; filter: string }): VNode {
  const wanted = filter.toLowerCase().split(' ');
  const routes = Object.entries(paths)
    .flatMap(([path, methods]) =>
      Object.entries(methods).map(([method, operation]) => ({ ...operation, method, path })),
    )
    .filter(({ method, path, summary, operationId }) =>
      wanted.every((word) => `${method} ${path} ${summary} ${operationId}`.toLowerCase().includes(word)),
    );
  if (routes.length === 0) return <Empty>No route matches.</Empty>;
  const summaryOf = ({ method, path, summary }: Route): VNode => (
    <>
      <b class={`method ${method}`}>{method.toUpperCase()}</b> <code>{path}</code> <span class="muted">{summary}</span>
    </>
  );
  return (
    <>
      {[...new Set(routes.map(({ tags }) => tags[0] ?? ''))].map((tag) => (
        <Card key={tag} title={tag}>
          {routes
            .filter(({ tags }) => tags[0] === tag)
            .map((route) => (
              <Unfolding key={route.operationId} summary={summaryOf(route)}>
                {() => <Details route={route} named={components.schemas} />}
              </Unfolding>
            ))}
        </Card>
      ))}
    </>
  );
}

export function Reference(): VNode {
  const reading = usePolled<Document>(FILE, 3000);
  const [filter, setFilter] = useState('');
  return (
    <>
      <PageHead title="API reference">
        <Search label="Route or operation" value={filter} onInput={setFilter} />
      </PageHead>
      <p class="muted">
        Send a token as "Authorization: Bearer TOKEN". {reading.data?.info.description} This page is made from{' '}
        <a href={FILE}>the OpenAPI file</a>.
      </p>
      <Loaded what="the OpenAPI file" reading={reading}>
        {(document) => <Routes document={document} filter={filter} />}
      </Loaded>
    </>
  );
}
