import { randomInt } from 'node:crypto';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { pino } from 'pino';
import { afterAll, onTestFinished } from 'vitest';
import { Teardown } from '../../src/runtime/teardown.js';

export const quietLog = pino({ level: process.env.WEFT_TEST_LOG ?? 'silent' });

/** Stops what it is given when the current test ends. */
export function testScope() {
  const scope = new Teardown();
  onTestFinished(() => scope.stop());
  return scope;
}

/** Stops what it is given when the current file or describe block ends. */
export function suiteScope() {
  const scope = new Teardown();
  afterAll(() => scope.stop());
  return scope;
}

export function tempDir(scope) {
  const dir = mkdtempSync(join(tmpdir(), 'weft-test-'));
  scope.defer(() => rmSync(dir, { recursive: true, force: true }));
  return dir;
}

/** A loopback address of its own, with the next few free too, so that every port can keep its usual number. */
export function freshAddress() {
  return `127.${randomInt(16, 250)}.${randomInt(0, 256)}.${randomInt(1, 240)}`;
}
