// Part of what is in etcd: see stored.ts.

export interface StoredUsage {
  project: string;
}

export const usageIndexes = { project: (row: StoredUsage) => row.project };
