import { createServer } from 'node:http';
import { collectDefaultMetrics, Gauge, Registry } from 'prom-client';
import { type Endpoint, listen } from './listen.js';
import type { Running } from './teardown.js';

export function createRegistry(): Registry {
  const registry = new Registry();
  collectDefaultMetrics({ register: registry });
  return registry;
}

/** A gauge that is read when Prometheus asks. */
export function gauge(registry: Registry, name: string, help: string, read: () => number): void {
  const metric: Gauge = new Gauge({ name, help, registers: [registry], collect: () => metric.set(read()) });
}

/** A gauge that counts the values of one label. */
export function census(registry: Registry, name: string, help: string, label: string, read: () => string[]): void {
  const collect = (): void => {
    const counts = new Map<string, number>();
    for (const value of read()) counts.set(value, (counts.get(value) ?? 0) + 1);
    metric.reset();
    for (const [value, count] of counts) metric.set({ [label]: value }, count);
  };
  const metric: Gauge = new Gauge({ name, help, labelNames: [label], registers: [registry], collect });
}

export function serveMetrics(registry: Registry, endpoint: Endpoint): Promise<Running> {
  const server = createServer({ requestTimeout: 10_000, headersTimeout: 10_000 }, (request, response) => {
    if (request.url?.split('?')[0] !== '/metrics') return void response.writeHead(404).end('see /metrics\n');
    registry.metrics().then(
      (text) => response.writeHead(200, { 'content-type': registry.contentType }).end(text),
      () => response.writeHead(500).end(),
    );
  });
  return listen(server, 'the metrics server', endpoint);
}
