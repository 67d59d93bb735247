import { isDeepStrictEqual } from 'node:util';
import type { MicroVms } from '../../client/microvms.js';
import { codeOf, WeftError } from '../../resources/errors.js';
import { type MicroVM, type MicroVmAction, microVmKind } from '../../resources/microvm.js';
import { parseDuration } from '../../resources/quantity.js';
import { pause } from '../../runtime/waiting.js';
import { type Globals, openContext } from '../context.js';
import { print, printRecord, printTable, rowOf } from '../output.js';
import { progressLines, tell } from '../terminal.js';
import type { WaitOptions } from './records.js';
import { specOf, type TemplateOptions, templateOf } from './template.js';
import { lastWords, printBytes } from './tenant-output.js';

/** A command may never listen on a published port, so a running guest gets only this long to. */
const LISTEN_WAIT_MS = 10_000;

export async function openMicroVms(options: Globals): Promise<MicroVms> {
  const { client, project } = await openContext(options);
  return client.microvms(project);
}

function describe({ name, status: { phase, host, reason, hypervisor } }: MicroVM): string {
  const engine = hypervisor === 'qemu-tcg' ? 'TCG, emulated' : 'KVM';
  return `${name}: ${phase}${phase === 'Starting' ? ` on ${host} (${engine})` : ''}${reason && phase !== 'Failed' ? `: ${reason}` : ''}`;
}

/** Follows the microVM, with progress, until it is up or at rest. */
async function settle(microvms: MicroVms, first: MicroVM, timeout: string): Promise<MicroVM> {
  const progress = progressLines();
  const giveUp = new AbortController();
  let timer = setTimeout(() => giveUp.abort(), parseDuration(timeout));
  let vm = first;
  let listening = false;
  try {
    for await (vm of microvms.follow(first.name, { signal: giveUp.signal })) {
      progress(describe(vm));
      const { phase, ready } = vm.status;
      if (ready || ['Stopped', 'Succeeded', 'Failed'].includes(phase)) return vm;
      if (phase !== 'Running' || listening) continue;
      listening = true;
      clearTimeout(timer);
      timer = setTimeout(() => giveUp.abort(), LISTEN_WAIT_MS);
    }
  } finally {
    clearTimeout(timer);
  }
  if (!giveUp.signal.aborted) throw new WeftError('not_found', `microvm ${vm.name} was deleted`);
  if (vm.status.phase !== 'Running')
    throw new WeftError('unavailable', `gave up after ${timeout}; the microVM is kept. ${describe(vm)}`);
  tell(
    `warning: ${vm.name} does not listen on all its published ports yet (127.0.0.1 does not count): see "weft microvm logs ${vm.name}"`,
  );
  return vm;
}

async function finish(
  microvms: MicroVms,
  written: MicroVM,
  options: WaitOptions,
  wantsRunning: boolean,
): Promise<void> {
  const vm = options.wait ? await settle(microvms, written, options.timeout) : written;
  printRecord(options.output, microVmKind, vm);
  if (options.wait && wantsRunning) throwIfDown(vm);
}

function throwIfDown(vm: MicroVM): void {
  const { phase, reason, console: lines } = vm.status;
  if (!['Failed', 'Stopped'].includes(phase)) return;
  throw new WeftError(
    'conflict',
    `microvm ${vm.name} ${phase === 'Failed' ? `failed: ${reason}` : 'was stopped'}${lastWords(lines)}`,
  );
}

interface RunOptions extends WaitOptions, TemplateOptions {
  port?: number[];
  label?: Record<string, string>;
  replace?: boolean;
  onHostLoss?: string;
  az?: string;
  rule?: string;
  count?: number;
  restart?: string;
  config?: Record<string, string>;
  volume?: MicroVM['spec']['volumes'];
}

/** Its config is kept, with what `spec` sets on top: that is changed by other commands. */
function respec(old: MicroVM | undefined, spec: MicroVM['spec'], { replace }: RunOptions): MicroVM['spec'] {
  if (old && !replace && !isDeepStrictEqual({ ...old.spec, config: {} }, { ...spec, config: {} }))
    throw new WeftError(
      'conflict',
      `microvm ${old.name} already exists with another spec: add --replace, or use another name`,
    );
  return old?.spec.config ? { ...spec, config: { ...old.spec.config, ...spec.config } } : spec;
}

async function runMany(options: RunOptions, names: string[], spec: MicroVM['spec']): Promise<void> {
  const { client, project } = await openContext(options);
  const microvms = client.microvms(project);
  const own = async (): Promise<MicroVM[]> => (await microvms.list()).items.filter(({ name }) => names.includes(name));
  const existing = await own();
  const recordOf = (name: string, old = existing.find((vm) => vm.name === name)) =>
    ({
      kind: 'MicroVM',
      project,
      name,
      spec: respec(old, spec, options),
      labels: { ...old?.labels, ...options.label },
    }) as const;
  await client.apply(
    names.map((name) => recordOf(name)),
    { together: true },
  );
  for (const { name } of existing) await microvms.start(name);
  const items = await Promise.all(
    (await own()).map((vm) => (options.wait ? settle(microvms, vm, options.timeout) : vm)),
  );
  print(options.output, { items }, () => printTable(items.map((vm) => rowOf(microVmKind, vm))));
  if (options.wait) items.forEach(throwIfDown);
}

export async function run(options: RunOptions, name: string, command: string[]): Promise<void> {
  const { port: ports, onHostLoss, az, rule, restart, config, volume: volumes, label: labels = {} } = options;
  const own = { ports, onHostLoss, az, rule, restart, config, volumes };
  const spec = specOf(microVmKind.spec, { ...templateOf(options, command), ...own });
  if (options.count)
    return runMany(
      options,
      Array.from({ length: options.count }, (_, index) => `${name}-${index + 1}`),
      spec,
    );
  const microvms = await openMicroVms(options);
  const vm = await microvms.put(name, { spec, labels }, { createOnly: true }).catch(async (error) => {
    if (codeOf(error) !== 'precondition_failed') throw error;
    await microvms.update(name, (old) => ({ spec: respec(old, spec, options), labels: { ...old.labels, ...labels } }));
    return microvms.start(name);
  });
  await finish(microvms, vm, options, true);
}

export async function act(
  action: MicroVmAction,
  options: WaitOptions & { force?: boolean },
  name: string,
): Promise<void> {
  const microvms = await openMicroVms(options);
  await finish(microvms, await microvms[action](name, { force: options.force }), options, action !== 'stop');
}

export async function logs(options: Globals & { follow?: boolean; tail?: number }, name: string): Promise<void> {
  const { follow, tail } = options;
  const microvms = await openMicroVms(options);
  const printLog = (): Promise<boolean> => printBytes(microvms.logs(name, { follow, tail }));
  for await (const vm of follow ? microvms.follow(name) : []) {
    // Until it is placed, there is no console to follow.
    if (vm.status.phase !== 'Pending') break;
    tell(describe(vm));
  }
  for (;;) {
    // A host that has not heard of it yet ends the stream at once.
    const isStarting = follow && (await microvms.get(name)).status.phase === 'Starting';
    if ((await printLog()) || !isStarting) return;
    await pause(250);
  }
}
