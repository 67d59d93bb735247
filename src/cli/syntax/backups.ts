import type { Command } from 'commander';

export function addBackupCommands(_cluster: Command): void {}
