import type { Command } from 'commander';

export function addFunction(_command: Command): void {}
