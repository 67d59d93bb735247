import { taskKind } from '../resources/task.js';
import { Collection } from './collection.js';
import type { Transport } from './transport.js';

export class Tasks extends Collection<typeof taskKind> {
  constructor(transport: Transport, project: string) {
    super(transport, taskKind, project);
  }
}
