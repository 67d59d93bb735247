import type { Operation } from './operation.js';

export function usageRoutes(): Operation[] {
  return []; // PLACEHOLDER
}
