// A copy of the daemon's log, for "weft host logs". It is kept as a guest's console is, and so outlasts a crash.

import { appendFileSync, mkdirSync } from 'node:fs';
import { join } from 'node:path';
import { guestFiles } from '../vmm/qemu-args.js';

export function logFolder(dir: string): string {
  return join(dir, 'log');
}

export function logCopier(dir: string): (line: string) => void {
  mkdirSync(logFolder(dir), { recursive: true, mode: 0o700 });
  return (line) => {
    try {
      appendFileSync(join(logFolder(dir), guestFiles.console), line, { mode: 0o600 });
    } catch {
      // A full disk must not stop the daemon, and stderr has the line.
    }
  };
}
