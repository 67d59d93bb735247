// The console in Chromium, with 1,000 simulated hosts and 10,000 microVMs: `npm run bench:console -- [SCREENSHOT]`. See docs/console.md.
import { startBrowser } from '../test/support/browser.js';
import { median } from './peers/contest.js';
import { CORES, onStage, until } from './peers/stage.js';
import { startWeft } from './peers/weft.js';
import { growHosts } from './simulated-hosts.js';

const [HOSTS, MICROVMS, PER_APPLY, ROUNDS] = [1000, 10_000, 500, 5];
const gpus = Array.from({ length: 8 }, (_, n) => ({ type: 'h200', address: `0000:0${n}:00.0`, numaNode: n >> 2 }));

async function fill(stage, { dcs: [dc], ca, client }) {
  await growHosts(stage, { ...dc, ca, client }, [], HOSTS, () => ({ vcpu: 64, gpus }));
  const place = (n) => ({ az: 'abc'[n % 3], rack: `r${Math.floor(n / 48)}` });
  await client.apply(Array.from({ length: HOSTS }, (_, n) => ({ kind: 'Host', name: `host-${n}`, spec: place(n) })));
  await client.flavors.put('gpu', { spec: { vcpu: 4, ram: '8Gi', gpu: 1, gpuType: 'h200' } });
  const microVm = (n) => ({
    kind: 'MicroVM',
    project: 'acme',
    name: `vm-${n}`,
    spec: { image: 'busybox', flavor: n % 2 ? 'tiny' : 'gpu' },
  });
  for (let from = 0; from < MICROVMS; from += PER_APPLY)
    await client.apply(Array.from({ length: PER_APPLY }, (_, n) => microVm(from + n)));
  await until('the microVMs', async () => (await dc.metric('weft_microvms{phase="Running"}')) === MICROVMS);
}

await onStage(async (stage) => {
  const weft = await startWeft(stage, { core: Object.values(CORES).join() });
  await fill(stage, weft);
  const browser = await startBrowser(stage, stage.dir);
  const page = await browser.newPage({ ignoreHTTPSErrors: true, viewport: { width: 1440, height: 900 } });
  await page.goto(weft.dcs[0].origin);
  await page.getByText('Use a token instead').click();
  await page.locator('input').fill(weft.adminToken);
  await page.keyboard.press('Enter');
  const [search, link] = [page.locator('[type=search]'), (text) => page.locator('header a', { hasText: text })];
  const steps = [
    ['Open the map', () => link('Capacity').click(), '[data-host=host-999]'],
    ['Filter it', () => search.fill('host-777'), '.az h3:has-text(" 1 host")'],
    ['Open a host', () => page.locator('[data-host=host-777]').click(), 'dialog table'],
    [
      'Open the list of microVMs',
      () => page.keyboard.press('Escape').then(() => link('Workloads').click()),
      'td a:text-is("vm-0")',
    ],
    ['Filter it', () => search.fill('vm-7777'), 'td[data-column=Name] a:text-is("vm-7777")'],
  ].map(([name, act, shown]) => ({ name, act, shown, times: [] }));
  for (let round = 0; round < ROUNDS; round++)
    for (const { act, shown, times } of steps) {
      const startedAt = performance.now();
      await act();
      await page.locator(shown).first().waitFor();
      await page.evaluate(() => new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn))));
      times.push(performance.now() - startedAt);
      if (process.argv[2] && round === 0 && act === steps[0].act) await page.screenshot({ path: process.argv[2] });
    }
  console.log('| Step | Median, ms |\n|---|---|');
  for (const { name, times } of steps) console.log(`| ${name} | ${Math.round(median(times))} |`);
});
