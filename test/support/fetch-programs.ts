import { progressLines } from '../../src/cli/terminal.js';
import { programs } from './programs.js';

export async function setup() {
  await programs({ progress: progressLines() });
}
