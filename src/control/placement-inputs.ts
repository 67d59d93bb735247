import type { Table } from '../resources/stored.js';

/** The tables beside hosts and claims that placement reads. A change to one may let a microVM or a pool that waits go on. */
export const CONSTRAINTS: readonly Table[] = ['rules', 'holds', 'power-budgets'];
