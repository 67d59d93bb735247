import { defineConfig } from 'vitest/config';

const common = { testTimeout: 120_000, hookTimeout: 180_000, expect: { poll: { timeout: 60_000, interval: 50 } } };

// These run `weft dev` and emulated guests, and need a core each. The others mostly wait.
const heavy = ['cli', 'dev', 'functions', 'guests'].map((name) => `test/${name}.test.ts`);

// These replace modules. The others share theirs, since loading them anew takes seconds for each file.
const mocking = ['catalogue', 'pools', 'stored-path'].map((name) => `test/${name}.test.ts`);

// Three agents that hold elections need both cores, and so does a guest that runs guests. They are part of the lab.
const alone = [
  'test/lab/chart-guests.test.ts',
  'test/lab/console.test.ts',
  'test/lab/fleet.test.ts',
  'test/lab/vfio.test.ts',
  'test/three-dcs.test.ts',
];

// `scripts/lab.sh` runs this beside the guides, which leave a core free.
const install = 'test/lab/install.test.ts';

// The other long tests run in a network namespace of their own.
const longOnline = ['debian', 'membership'].map((name) => `test/long/${name}.test.ts`);

function project(name, groupOrder, maxWorkers, settings) {
  return { test: { ...common, name, maxWorkers, sequence: { groupOrder }, ...settings } };
}

export default defineConfig({
  test: {
    globalSetup: 'test/support/fetch-programs.ts',
    projects: [
      project('main-light', 1, 3, {
        include: ['test/*.test.ts'],
        exclude: [...heavy, ...alone, ...mocking],
        isolate: false,
      }),
      project('main-mocking', 1, 3, { include: mocking }),
      project('main-heavy', 2, 2, { include: heavy }),
      project('lab', 3, 2, { include: ['test/lab/*.test.ts'], exclude: [...alone, install], testTimeout: 600_000 }),
      project('lab-alone', 4, 1, { include: alone, testTimeout: 600_000 }),
      project('lab-install', 4, 1, { include: [install], testTimeout: 600_000 }),
      project('long', 4, 1, { include: longOnline, testTimeout: 600_000 }),
      // Each runs in a network namespace of its own.
      project('manual', 5, 1, { include: ['test/manual/*.test.ts'], testTimeout: 600_000 }),
      project('faults', 5, 1, { include: ['test/faults/*.test.ts'], testTimeout: 900_000 }),
      project('deployed', 6, 1, { include: ['test/deployed/*.test.ts'], testTimeout: 1_200_000, bail: 1 }),
      project('long-offline', 6, 1, {
        include: ['test/long/*.test.ts'],
        exclude: longOnline,
        testTimeout: 1_200_000,
        bail: 1,
      }),
      project('formats', 7, 1, { include: ['test/formats/write-sample.ts'], testTimeout: 600_000 }),
    ],
  },
});
