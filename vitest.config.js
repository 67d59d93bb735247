import { defineConfig } from 'vitest/config';

const common = { testTimeout: 120_000, hookTimeout: 180_000, expect: { poll: { timeout: 60_000, interval: 50 } } };

export default defineConfig({
  test: {
    // Most files run real etcd members and emulated guests, which need the cores to themselves.
    fileParallelism: false,
    globalSetup: 'test/support/fetch-programs.ts',
    projects: [
      { test: { ...common, name: 'main', include: ['test/*.test.ts'] } },
      { test: { ...common, name: 'lab', include: ['test/lab/*.test.ts'], testTimeout: 600_000 } },
      // Run in a network namespace of its own: see `npm run test:faults`.
      { test: { ...common, name: 'faults', include: ['test/faults/*.test.ts'], testTimeout: 900_000 } },
    ],
  },
});
