import type { Command } from 'commander';

export function addApiKey(_command: Command): void {}
