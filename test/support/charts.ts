// Kubernetes objects, and charts of them.
import { mkdirSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { tempDir } from './scope.js';

export const container = (more = {}) => ({ name: 'main', image: 'busybox', ...more });

export const sh = (script, more = {}) => container({ command: ['sh', '-c', script], ...more });

const template = (app, spec) => ({
  metadata: { labels: { app } },
  spec: { containers: [container()], terminationGracePeriodSeconds: 1, ...spec },
});

export function deployment(name, pod = {}, more = {}) {
  return {
    apiVersion: 'apps/v1',
    kind: 'Deployment',
    metadata: { name },
    spec: { template: template(name, pod), ...more },
  };
}

export function job(name, pod = {}, more = {}) {
  const spec = { backoffLimit: 0, template: template(name, { restartPolicy: 'Never', ...pod }), ...more };
  return { apiVersion: 'batch/v1', kind: 'Job', metadata: { name }, spec };
}

export const core = (kind, name, fields) => ({ apiVersion: 'v1', kind, metadata: { name }, ...fields });

export const service = (name, ports = [{ port: 80 }], more = {}) =>
  core('Service', name, { spec: { selector: { app: name }, ports, ...more } });

export const rendered = (objects) =>
  objects.map((each) => `---\n${typeof each === 'string' ? each : JSON.stringify(each, undefined, 1)}\n`).join('');

/** The folder of a chart. An object that is text is a template. */
export function chartOf(scope, objects, files = {}) {
  const dir = tempDir(scope);
  const all = {
    'Chart.yaml': 'apiVersion: v2\nname: made\nversion: 1.0.0\n',
    'templates/all.yaml': rendered(objects),
    ...files,
  };
  for (const [name, text] of Object.entries(all)) {
    mkdirSync(dirname(join(dir, name)), { recursive: true });
    writeFileSync(join(dir, name), text);
  }
  return dir;
}
