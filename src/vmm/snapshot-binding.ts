// What a snapshot depends on, beside its key.
import { stat } from 'node:fs/promises';
import { cpus } from 'node:os';
import type { Launch } from '../resources/guest.js';
import { runProgram } from '../runtime/processes.js';
import { sha256 } from '../runtime/secrets.js';
import { version } from '../runtime/version.js';
import type { Materials } from './guest-setup.js';
import type { Machine } from './launch.js';

/** Its key, if it may use one. Devices and volumes cannot be cloned, and published ports let callers in before the snapshot. */
export function snapshotKeyOf({ serve, gpus, volumes, ports }: Launch): string | undefined {
  return gpus.length + volumes.length + ports.length === 0 ? serve?.snapshot : undefined;
}

/** A root disk that was built again from the same image has another layout, which a guest's caches would not match. */
async function identityOf(path: string): Promise<unknown> {
  const { ino, size, birthtimeMs } = await stat(path);
  return [path, ino, size, birthtimeMs];
}

/** The part that holds for all guests of one daemon. */
export async function describeMachine({ tools, boot, accelerator }: Machine): Promise<string> {
  const files = await Promise.all([boot.kernel, boot.initrd].map(identityOf));
  const qemu = await runProgram([tools.qemu, '--version']);
  return JSON.stringify([version, files, qemu, accelerator.kind, accelerator.tscKhz, cpus()[0]?.model]);
}

/** It has the secrets' values in it, so it is stored only with a salt. */
export async function bindingOf(machine: string, launch: Launch, { rootDisk, secrets }: Materials): Promise<string> {
  const { project, serve, vcpu, ramBytes, scratchBytes } = launch;
  const size = [vcpu, ramBytes, scratchBytes];
  return sha256(JSON.stringify([machine, project, serve?.pool, size, await identityOf(rootDisk), secrets]));
}
