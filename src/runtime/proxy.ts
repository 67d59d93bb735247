import { once } from 'node:events';
import { request as requestPlain } from 'node:http';
import { request as requestSecure } from 'node:https';
import { BlockList, isIP, type Socket } from 'node:net';
import { unescape as decode } from 'node:querystring';
import type { SecureContext } from 'node:tls';
import { hostPort, isLoopback } from '../resources/addressing.js';
import { messageOf } from '../resources/errors.js';
import type { Proxy as ProxyConfig } from '../resources/outbound.js';

/** `entry` is an address or a range. */
function holds(entry: string, address: string): boolean {
  const [network = '', bits] = entry.split('/');
  const version = isIP(network);
  const most = version === 4 ? 32 : 128;
  if (version !== isIP(address) || !/^\d+$/.test(bits ?? '0') || Number(bits) > most) return false;
  const family = version === 4 ? 'ipv4' : 'ipv6';
  const range = new BlockList();
  range.addSubnet(network, Number(bits ?? most), family);
  return range.check(address, family);
}

/** An HTTP proxy that opens tunnels. Its credentials stay in here. */
export class HttpProxy {
  readonly #url: URL;
  readonly #except: string[];

  constructor({ url, except }: ProxyConfig) {
    this.#url = new URL(url);
    this.#except = except.map((entry) => entry.toLowerCase().replace(/^\.|\.$/g, ''));
  }

  /** `host` is a name in lower case, or an address without brackets. */
  carries(host: string, port: number): boolean {
    const name = host.replace(/\.$/, '');
    const matches = (entry: string): boolean =>
      entry === `${name}:${port}` || (isIP(name) ? holds(entry, name) : `.${name}`.endsWith(`.${entry}`));
    return !isLoopback(name) && !this.#except.some(matches);
  }

  /** `secureContext` is what to trust for a proxy that is itself reached by HTTPS. */
  async tunnel(
    host: string,
    port: number,
    secureContext: SecureContext | undefined,
    timeoutMs: number,
  ): Promise<Socket> {
    const { origin, protocol, hostname, username, password } = this.#url;
    const target = hostPort(host, port);
    const credentials = Buffer.from(`${decode(username)}:${decode(password)}`).toString('base64');
    const signal = AbortSignal.timeout(timeoutMs);
    const options = {
      method: 'CONNECT',
      path: target,
      headers: { host: target, ...((username || password) && { 'proxy-authorization': `Basic ${credentials}` }) },
      agent: false,
      secureContext,
      // Node would take the name from the Host header, which is the target's.
      servername: isIP(hostname.replace(/^\[|\]$/g, '')) ? '' : hostname,
    };
    const request = (protocol === 'https:' ? requestSecure : requestPlain)(origin, options).on('error', () => {});
    const [{ statusCode }, socket, head] = await once(request.end(), 'connect', { signal }).catch((error) => {
      request.destroy();
      throw new Error(
        `the proxy ${origin} ${signal.aborted ? `did not answer in ${timeoutMs / 1000} s` : `failed: ${messageOf(error)}`}`,
      );
    });
    if (statusCode >= 200 && statusCode < 300) {
      if (head.length > 0) socket.unshift(head);
      return socket;
    }
    socket.destroy();
    const advice = statusCode === 407 || statusCode === 401 ? ': check the user and password in proxy.url' : '';
    throw new Error(`the proxy ${origin} answered ${statusCode} for ${target}${advice}`);
  }
}
