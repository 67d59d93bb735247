import type { Operation } from './operation.js';

export function taskRoutes(): Operation[] {
  return [];
}
