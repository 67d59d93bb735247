import type { Command } from 'commander';

export function addTask(_command: Command): void {}
