import { spawn } from 'node:child_process';
import { existsSync } from 'node:fs';
import { dirname } from 'node:path';
import { Transport } from '../../client/transport.js';
import { devPaths } from '../../dev/layout.js';
import { hostPort } from '../../resources/addressing.js';
import { connectionOf, findConfig, type Globals } from '../context.js';
import { print } from '../output.js';
import { shellWord, tell } from '../terminal.js';

function trustAdvice(caFile: string): string {
  const ca = shellWord(caFile);
  return [
    "Your browser does not know this dev cluster's CA. Accept its warning, once for each DC, or trust the CA:",
    '',
    '  Chrome, Chromium and Edge on Linux (certutil is in libnss3-tools), and then restart the browser:',
    `    mkdir -p ~/.pki/nssdb && certutil -d sql:$HOME/.pki/nssdb -A -t C,, -n weft-dev -i ${ca}`,
    `  Firefox: Settings > Certificates > View Certificates > Authorities > Import, and choose ${ca}`,
    '',
    'Whoever can read that folder can then pose as any site to you, so remove it when you are done:',
    '    certutil -d sql:$HOME/.pki/nssdb -D -n weft-dev',
    '',
  ].join('\n');
}

/** A browser may stay in the foreground, so it is not waited for beyond its start. */
function openInBrowser(url: string): void {
  const hasDisplay = process.platform === 'darwin' || process.env.DISPLAY || process.env.WAYLAND_DISPLAY;
  const opener = process.env.BROWSER || (hasDisplay && (process.platform === 'darwin' ? 'open' : 'xdg-open'));
  if (!opener) {
    tell('There is no display here: open that address in a browser.');
    return;
  }
  spawn(opener, [url], { detached: true, stdio: 'ignore' })
    .on('error', () => tell(`Cannot run ${opener}: open that address in a browser.`))
    .unref();
}

export async function openConsole(options: Globals & { open: boolean }): Promise<void> {
  const config = await findConfig();
  const transport = new Transport((await connectionOf(config)).options);
  const { target } = await transport
    .send({ method: 'GET', path: '/.well-known/weft', anonymous: true })
    .finally(() => transport.close());
  // A browser asks the system's resolver, and no other.
  const url = `https://${hostPort(config.dnsServers ? target.address : target.name, target.port)}/`;
  if (config.caFile && existsSync(devPaths(dirname(config.caFile)).settings)) tell(trustAdvice(config.caFile));
  print(options.output, { url }, () => console.log(url));
  if (options.open) openInBrowser(url);
}
