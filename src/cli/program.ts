import type { Command } from 'commander';
import { rootCommand } from './outline.js';
import { addAccountCommands } from './syntax/account.js';
import { addDevCommands } from './syntax/dev.js';
import { addJournalCommands } from './syntax/journal.js';
import { addLockCommands } from './syntax/locks.js';
import { addGpuCommands, addPlacementCommands } from './syntax/placement.js';
import { addRecordCommands } from './syntax/records.js';
import { addServerCommands } from './syntax/servers.js';
import { addUsageCommand } from './syntax/usage.js';

export function buildProgram(): Command {
  const program = rootCommand();
  addRecordCommands(program.commandsGroup('Records:'));
  addLockCommands(program);
  addGpuCommands(program);
  addPlacementCommands(program.commandsGroup('Manifests and reports:'));
  addUsageCommand(program);
  addJournalCommands(program);
  addAccountCommands(program.commandsGroup('Your account:'));
  addDevCommands(program.commandsGroup('Running Weft:'));
  addServerCommands(program);
  return program;
}
