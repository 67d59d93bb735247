import type { Operation } from './operation.js';

export function modelRoutes(): Operation[] {
  return []; // PLACEHOLDER
}
