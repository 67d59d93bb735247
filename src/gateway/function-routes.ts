import type { Operation } from './operation.js';

export function functionRoutes(): Operation[] {
  return [];
}
