import type { Log } from '../runtime/log.js';
import type { Guest } from '../vmm/guest.js';

/** Follows the progress of one task's guest, and takes its results before it powers off. */
export class TaskWatch {
  progress: number | undefined;

  constructor(
    readonly dir: string,
    readonly guest: Guest,
    readonly options: { log: Log; signal: AbortSignal; onChange(): void },
  ) {}

  /** Called once the command is over and that is on disk. A daemon that adopts the guest calls it again. */
  async collect(): Promise<void> {}
}
