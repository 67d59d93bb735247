// What appliance/monitoring ships, with the real Prometheus and promtool.

import { copyFileSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, expect, it } from 'vitest';
import { parse } from 'yaml';
import { packageFile } from '../../src/runtime/files.js';
import { runProgram } from '../../src/runtime/processes.js';
import { provide } from '../../src/toolchain/tools.js';
import { startAppliance } from '../support/appliance.js';
import { launch, newUser, startDev } from '../support/cli.js';
import { corporateCa } from '../support/corporate.js';
import { debian } from '../support/programs.js';
import { startProvider } from '../support/provider.js';
import { freshAddress, suiteScope, tempDir } from '../support/scope.js';
import { addHost } from '../support/scripted-host.js';

const scope = suiteScope();
const shipped = (name) => packageFile(`appliance/monitoring/${name}`);
const { rules } = parse(readFileSync(shipped('alerts.yaml'), 'utf8')).groups[0];
const dashboard = JSON.parse(readFileSync(shipped('dashboard.json'), 'utf8'));
const charts = dashboard.panels.flatMap(({ targets = [] }) => targets.map(({ expr }) => expr));
const scrape = async (target) => (await fetch(`http://${target}/metrics`)).text();
let tools;
let site;
let targets;

beforeAll(async () => {
  tools = await provide({
    prometheus: debian('prometheus', 'prometheus', 'usr/bin/prometheus'),
    promtool: debian('promtool', 'prometheus', 'usr/bin/promtool'),
  });
  const { files } = await (await corporateCa(scope)).issue(['gateway.example.com']);
  site = await startAppliance(scope, { ...files, hostTimeout: '2s' });
  const gpus = [{ type: 'nvidia-h200', address: '0000:1b:00.0', numaNode: 0 }];
  site.host = await addHost(scope, site, 'gpu-a1', { gpus });
  const external = { url: `${(await startProvider(scope)).origin}/v1`, model: 'far' };
  await site.client.models('acme').put('far', { spec: { external } });
  const body = { model: 'acme/far', stream: true, messages: [{ role: 'user', content: 'Hello' }] };
  expect((await site.call('POST', '/v1/chat/completions', { body })).status).toBe(200);
  // For a real node daemon.
  const dev = await startDev(scope, newUser(scope));
  targets = { weft: `${site.address}:7490`, 'weft-hosts': `${dev.address}:7491` };
}, 400_000);

it("passes promtool's checks: the config, the rules' tests, and the metrics of an agent and of a host", async () => {
  expect(await runProgram([tools.promtool, 'check', 'config', shipped('prometheus.yaml')])).toContain('SUCCESS');
  expect(await runProgram([tools.promtool, 'test', 'rules', shipped('alerts.test.yaml')])).toContain('SUCCESS');
  for (const target of Object.values(targets))
    expect(await runProgram([tools.promtool, 'check', 'metrics'], { input: await scrape(target) })).toBe('');
});

it('has a test that fires each alert, and a line in the docs for each alert and metric', async () => {
  const tests = readFileSync(shipped('alerts.test.yaml'), 'utf8');
  const docs = ['monitoring', 'usage', 'delivery'].map((page) => readFileSync(packageFile(`docs/${page}.md`))).join('');
  const alerts = rules.map(({ alert }) => alert);
  const metrics = (await Promise.all(Object.values(targets).map(scrape))).join('').match(/(?<=^# TYPE )weft_\w+/gm);
  expect(alerts.filter((name) => !tests.includes(`alertname="${name}"`))).toEqual([]);
  expect([...alerts, ...metrics].filter((name) => !new RegExp(`\`${name}[\`{]`).test(docs))).toEqual([]);
});

it('names only metrics that exist', async () => {
  const text = (await Promise.all(Object.values(targets).map(scrape))).join('');
  const served = [...text.matchAll(/^# TYPE (\w+) (\w+)$/gm)].flatMap(([, name, type]) =>
    type === 'histogram' ? [`${name}_bucket`, `${name}_count`, `${name}_sum`] : name,
  );
  const queries = [...rules.map(({ expr }) => expr), ...charts, dashboard.templating.list[1].query];
  const named = new Set(queries.join(' ').match(/\b(weft|process|nodejs)_\w+/g));
  expect(named.size).toBeGreaterThan(25);
  expect([...named].filter((name) => !served.includes(name))).toEqual([]);
});

it('runs in Prometheus, which answers every chart and notices a lost host', async () => {
  const dir = tempDir(scope);
  const config = parse(readFileSync(shipped('prometheus.yaml'), 'utf8'));
  config.global = { scrape_interval: '1s', evaluation_interval: '1s' };
  for (const job of config.scrape_configs) job.static_configs = [{ targets: [targets[job.job_name]] }];
  writeFileSync(join(dir, 'prometheus.yaml'), JSON.stringify(config));
  copyFileSync(shipped('alerts.yaml'), join(dir, 'alerts.yaml'));
  const endpoint = `${freshAddress()}:9090`;
  const args = ['--config.file=prometheus.yaml', '--storage.tsdb.path=data', `--web.listen-address=${endpoint}`];
  launch(scope, [tools.prometheus, ...args], { cwd: dir });
  const ask = async (expr) => {
    const query = expr.replaceAll('$job', 'weft').replaceAll('$__rate_interval', '1m');
    const answer = await (await fetch(`http://${endpoint}/api/v1/query?${new URLSearchParams({ query })}`)).json();
    if (answer.error) throw new Error(`${query}: ${answer.error}`);
    return answer.data.result;
  };
  const labels = async (expr, label) => (await ask(expr)).map(({ metric }) => metric[label]).sort();

  await expect.poll(() => labels('up == 1', 'job')).toEqual(['weft', 'weft-hosts']);
  for (const expr of charts) await ask(expr);
  const gpus = charts.find((expr) => expr.includes('weft_gpus'));
  expect(await ask(gpus)).toMatchObject([{ metric: { type: 'nvidia-h200', state: 'free' } }]);
  site.host.stop();
  await expect.poll(() => labels('ALERTS', 'alertname')).toContain('WeftHostLost');
});
