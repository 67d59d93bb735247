import { existsSync } from 'node:fs';
import { type DevCluster, startDev } from '../../dev/dev.js';
import { DEV_DNS_PORT, type DevSettings, defaultDevDir, devPaths } from '../../dev/layout.js';
import { DEFAULT_ZONE, hostPort, serviceName } from '../../resources/addressing.js';
import { defaultPorts } from '../../resources/config.js';
import { WeftError } from '../../resources/errors.js';
import { plain } from '../../resources/plain-text.js';
import { ownConfigFile } from '../context.js';
import { aborted, paint, progressLines, shellWord, stopSignal, tell } from '../terminal.js';
import { devDirOf } from './dev-folder.js';

function banner(dir: string, { dcs, issuer, hosts }: DevCluster): string {
  const paths = devPaths(dir);
  const each = (port: number, around: (endpoint: string) => string): string =>
    dcs.map(({ address }) => around(hostPort(address, port))).join('  ');
  const note = hosts[0]?.status.hypervisorNote;
  const weft = process.env.npm_command ? 'npx weft' : 'weft';
  const foundByDefault = dir === defaultDevDir() && !process.env.WEFT_CONFIG && !existsSync(ownConfigFile());
  const page = "'mkdir /www; echo hello > /www/index.html; httpd -f -p 80 -h /www'";
  return [
    `  Gateway  ${dcs.map(({ gateway }) => gateway).join('  ')}`,
    `  DNS      ${each(DEV_DNS_PORT, (endpoint) => endpoint)}`,
    `  Issuer   ${issuer}`,
    `  Metrics  ${each(defaultPorts.metrics, (endpoint) => `http://${endpoint}/metrics`)}`,
    `  Guests   ${note ? `TCG (emulated, so slower). No KVM, because ${note}` : 'KVM'}`,
    `  CA       ${paths.ca}`,
    `  Logs     ${dcs.map((dc) => `${dc.dir}/*.log`).join('  ')}`,
    '',
    'Try this in another terminal. Ctrl-C here stops everything, and keeps the data.',
    '',
    ...(foundByDefault ? [] : [`  export WEFT_CONFIG=${shellWord(paths.clientConfig)}`]),
    `  ${weft} microvm run web --image busybox --flavor tiny --port 80 --wait -- sh -c ${page}`,
    `  ${weft} console`,
    `  dig @${dcs[0]?.address} -p ${DEV_DNS_PORT} SRV ${serviceName(DEFAULT_ZONE)}`,
    ...(dcs.length > 1
      ? [`  ${weft} dev kill a${dir === defaultDevDir() ? '' : ` --dir ${shellWord(dir)}`} && ${weft} status`]
      : []),
    '',
  ].join('\n');
}

export async function runDev(options: Partial<DevSettings> & { dir?: string }): Promise<void> {
  if (process.platform !== 'linux') {
    throw new WeftError(
      'environment',
      '"weft dev" needs Linux, with etcd and QEMU: run it in a Debian 12 VM, or under WSL 2',
    );
  }
  const { address, dcs, oidcIssuer, allowEgress } = options;
  const dir = devDirOf(options);
  const signal = stopSignal();
  const cluster = await startDev({
    dir,
    address,
    dcs,
    oidcIssuer,
    allowEgress,
    signal,
    progress: progressLines(),
  }).catch((error) => (signal.aborted ? undefined : Promise.reject(error)));
  if (!cluster) return;
  console.log(`\n${paint(process.stdout, 'bold', 'Weft is ready.')}\n\n${plain(banner(dir, cluster))}`);
  await aborted(signal);
  tell('Stopping');
  await cluster.stop();
}
