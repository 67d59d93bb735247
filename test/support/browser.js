// Headless Chromium, for the console's tests and its benchmark.
import { chromium } from 'playwright-core';
import { findOnPath } from '../../dist/toolchain/cache.js';

/** It reaches loopback alone. It trusts the CAs in `home`, as a user's would. */
export async function startBrowser(scope, home) {
  const executablePath = findOnPath('chromium');
  if (!executablePath) throw new Error('chromium is not on PATH: install it, with libnss3-tools and a font');
  const args = [
    '--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*',
    '--no-proxy-server',
    '--disable-gpu',
    '--disable-quic',
  ];
  const browser = await chromium.launch({ executablePath, args, env: { PATH: process.env.PATH, HOME: home } });
  scope.defer(() => browser.close());
  return browser;
}
