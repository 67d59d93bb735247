import { dirname, join } from 'node:path';
import { messageOf, WeftError } from '../resources/errors.js';
import type { ConfinementConfig } from '../resources/isolation.js';
import { parseSize } from '../resources/quantity.js';
import type { Log } from '../runtime/log.js';
import { type ProcessId, runProgram } from '../runtime/processes.js';
import type { Accelerator } from './accelerator.js';
import type { BootFiles } from './boot-files.js';
import { limitsFor } from './cgroup-plan.js';
import { Cgroups } from './cgroups.js';
import { type Cell, type Jail, jailedCommand, prepareJailer, vfioNodes } from './jailer.js';
import {
  type GuestPlan,
  memlockCommand,
  qemuArgs,
  qemuCommand,
  snapshotSteps,
  translationCacheBytes,
} from './qemu-args.js';
import type { VmmTools } from './tools.js';

interface ConfinementOptions {
  nodeDir: string;
  config: ConfinementConfig;
  tools: Pick<VmmTools, 'qemu' | 'cc'>;
  accelerator: Accelerator;
  log: Pick<Log, 'warn'>;
}

export function isRoot(): boolean {
  return process.geteuid?.() === 0;
}

function acceleratorNodes({ kind }: Accelerator): string[] {
  return kind === 'kvm' ? ['/dev/kvm'] : [];
}

/** The strongest jail in which QEMU really starts. */
async function findJail(
  { config, tools, accelerator }: ConfinementOptions,
  jailer: string,
  problems: string[],
): Promise<Jail | undefined> {
  const dir = dirname(jailer);
  const cell: Cell = { dir, devices: acceleratorNodes(accelerator), folders: [], offline: true };
  // It ends by itself, but only after it has set up the accelerator, which shows that its user may open /dev/kvm.
  const trial = `-nodefaults -display none -machine none -accel ${accelerator.kind} -dump-vmstate /dev/null`.split(' ');
  for (const namespaces of [true, false]) {
    const jail = { jailer, qemu: tools.qemu, firstUid: config.firstUid, namespaces };
    try {
      await runProgram(jailedCommand(jail, cell, () => trial));
      return jail;
    } catch (error) {
      problems.push(`QEMU gets no ${namespaces ? 'namespaces' : 'user of its own'} (${messageOf(error)})`);
    }
  }
  return undefined;
}

/** What keeps a QEMU that its guest has taken over from the host and from other guests. Without root, there is only its sandbox. */
export class Confinement {
  private constructor(
    private readonly options: ConfinementOptions,
    private readonly jailer: string,
    private readonly jail?: Jail,
    private readonly cgroups?: Cgroups,
  ) {}

  static async open(options: ConfinementOptions): Promise<Confinement> {
    const jailer = await prepareJailer(join(options.nodeDir, 'jailer'), options.tools.cc);
    if (!isRoot()) return new Confinement(options, jailer);
    const { cgroups, problems } = await Cgroups.open(options.config.cgroup);
    const jail = await findJail(options, jailer, problems);
    if (problems.length > 0 && options.config.required) {
      const advice = 'set confinement.required to false to run them with what there is';
      throw new WeftError('environment', `guests cannot be confined here: ${problems.join('; ')}: ${advice}`);
    }
    for (const problem of problems) options.log.warn({ problem }, 'guests are not fully confined');
    return new Confinement(options, jailer, jail, cgroups);
  }

  /** The same limits, for a QEMU that keeps the daemon's user. */
  withoutJail(): Confinement {
    return new Confinement(this.options, this.jailer, undefined, this.cgroups);
  }

  /** To be run in `dir`. */
  command(dir: string, plan: GuestPlan, boot: BootFiles): string[] {
    const { tools, accelerator } = this.options;
    const { link, devices } = plan;
    const steps = snapshotSteps(plan);
    if (!this.jail)
      return [
        ...(steps.length > 0 ? [this.jailer, ...steps, '--'] : []),
        ...qemuCommand(tools.qemu, plan, boot, accelerator),
      ];
    const functions = devices?.cards
      .flat()
      .map((each) => ('host' in each ? `/sys/bus/pci/devices/${each.host}` : each.sysfsdev));
    const cell: Cell = {
      dir,
      devices: [...acceleratorNodes(accelerator), ...(functions ? vfioNodes(functions) : [])],
      folders: functions ? ['/sys'] : [],
      offline: link.tap !== undefined,
    };
    return [
      ...memlockCommand(plan),
      ...jailedCommand(this.jail, cell, (files) => qemuArgs(plan, boot, accelerator, files), steps),
    ];
  }

  /** Call before the command runs. `removeCgroups` undoes it. */
  async limit(
    dir: string,
    { instance, launch }: GuestPlan,
    qemu: ProcessId,
    watchdog: ProcessId | undefined,
  ): Promise<void> {
    const { config, accelerator } = this.options;
    // The configured overhead has room for the smallest cache.
    const moreCache = translationCacheBytes(accelerator, launch.ramBytes) - translationCacheBytes(accelerator, 0);
    const limits = limitsFor(launch, parseSize(config.memoryOverhead) + moreCache);
    await this.cgroups?.enclose(dir, instance, limits, qemu.pid, watchdog?.pid);
  }
}
