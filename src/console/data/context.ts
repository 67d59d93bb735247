import { createContext } from 'preact';
import { useContext } from 'preact/hooks';
import { type Access, roles } from '../../resources/kind.js';
import type { Caller } from '../../resources/messages.js';
import type { Api } from './api.js';

export const ApiContext = createContext<Api | undefined>(undefined);
export const CallerContext = createContext<Caller | undefined>(undefined);

function provided<Value>(value: Value | undefined): Value {
  if (value === undefined) throw new Error('this part is only for a page that is signed in');
  return value;
}

export function useApi(): Api {
  return provided(useContext(ApiContext));
}

export function useCaller(): Caller {
  return provided(useContext(CallerContext));
}

/** Only decides what is offered. The gateway decides what is done. */
export function may({ admin, projects }: Caller, access: Access, project?: string): boolean {
  if (admin || access === 'signed-in') return true;
  const role = Object.entries(projects).find(([name]) => name === project)?.[1];
  return access !== 'cluster-admin' && role !== undefined && roles.indexOf(role) >= roles.indexOf(access);
}
