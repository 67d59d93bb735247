import { createServer } from 'node:http';
import { collectDefaultMetrics, Gauge, Registry } from 'prom-client';
import { type Endpoint, listen } from './listen.js';
import type { Running } from './teardown.js';
import { version } from './version.js';

export function createRegistry(): Registry {
  const registry = new Registry();
  // The lag's percentiles need a timer that wakes the process 100 times a second. The lag at each scrape does not.
  collectDefaultMetrics({ register: registry, eventLoopMonitoringPrecision: 3_600_000 });
  for (const what of ['min', 'max', 'mean', 'stddev', 'p50', 'p90', 'p99'])
    registry.removeSingleMetric(`nodejs_eventloop_lag_${what}_seconds`);
  // Gauges whose names pass for a counter's. Each is the sum of the gauge without that ending.
  for (const what of ['handles', 'requests', 'resources']) registry.removeSingleMetric(`nodejs_active_${what}_total`);
  const labelNames = ['version'];
  new Gauge({ name: 'weft_build_info', help: 'Always 1', labelNames, registers: [registry] }).set({ version }, 1);
  return registry;
}

/** A gauge that is read when Prometheus asks. */
export function gauge(registry: Registry, name: string, help: string, read: () => number): void {
  const metric: Gauge = new Gauge({ name, help, registers: [registry], collect: () => metric.set(read()) });
}

/** A gauge with a count for each value of one label. A value may be given more than once. */
export function census(
  registry: Registry,
  name: string,
  help: string,
  label: string,
  read: () => [string, number][],
): void {
  const collect = (): void => {
    metric.reset();
    for (const [value, count] of read()) metric.inc({ [label]: value }, count);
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
