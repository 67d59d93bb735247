import type { Command } from 'commander';

export function addPackagingCommands(_appliance: Command, _node: Command): void {}
