import { WeftError } from '../../resources/errors.js';
import type { MicroVM } from '../../resources/microvm.js';
import { parseDuration } from '../../resources/quantity.js';
import type { Globals } from '../context.js';
import { print, printTable } from '../output.js';
import { tell } from '../terminal.js';
import { openMicroVms } from './microvms.js';
import type { WaitOptions } from './records.js';

function show({ output }: Globals, { spec: { config = {} }, status }: MicroVM): void {
  const { configRevision: revision = 0, appliedConfigRevision: appliedRevision } = status;
  print(output, { config, revision, appliedRevision }, () => {
    const rows = Object.entries(config).map(([KEY, VALUE]) => ({ KEY, VALUE }));
    if (rows.length > 0) printTable(rows);
    const state =
      appliedRevision === revision
        ? 'The guest has it'
        : status.phase === 'Running'
          ? 'It is on its way to the guest'
          : 'The guest gets it when it starts';
    tell(revision === 0 ? 'It has no config.' : `Revision ${revision}. ${state}.`);
  });
}

async function change(
  options: WaitOptions,
  name: string,
  edit: (config: Record<string, string>) => Record<string, string>,
): Promise<void> {
  const microvms = await openMicroVms(options);
  let vm = await microvms.update(name, ({ spec }) => {
    const config = edit(spec.config ?? {});
    return { spec: { ...spec, config: Object.keys(config).length > 0 ? config : undefined } };
  });
  const { configRevision = 0 } = vm.status;
  const signal = AbortSignal.timeout(parseDuration(options.timeout));
  for await (vm of options.wait ? microvms.follow(name, { signal }) : []) {
    const { phase, appliedConfigRevision = 0 } = vm.status;
    if (appliedConfigRevision >= configRevision || ['Stopped', 'Succeeded', 'Failed'].includes(phase)) break;
  }
  if (options.wait && signal.aborted)
    throw new WeftError(
      'unavailable',
      `revision ${configRevision} is stored, but the guest does not have it after ${options.timeout}`,
    );
  show(options, vm);
}

export function set(options: WaitOptions, name: string, values: Record<string, string>): Promise<void> {
  return change(options, name, (config) => ({ ...config, ...values }));
}

export function unset(options: WaitOptions, name: string, keys: string[]): Promise<void> {
  return change(options, name, (config) => {
    const missing = keys.find((key) => !Object.hasOwn(config, key));
    if (missing !== undefined) throw new WeftError('not_found', `the config of ${name} has no key ${missing}`);
    return Object.fromEntries(Object.entries(config).filter(([key]) => !keys.includes(key)));
  });
}

export async function list(options: Globals, name: string): Promise<void> {
  show(options, await (await openMicroVms(options)).get(name));
}
