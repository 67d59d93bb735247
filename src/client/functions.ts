import { functionKind } from '../resources/function.js';
import { Collection } from './collection.js';
import type { Transport } from './transport.js';

export class Functions extends Collection<typeof functionKind> {
  constructor(transport: Transport, project: string) {
    super(transport, functionKind, project);
  }
}
