import type { Endpoint } from '../runtime/listen.js';
import { freeLoopbackPort } from '../runtime/port-check.js';
import type { GuestNetwork } from './guest-network.js';

/** What QEMU's user networking gives every guest. */
export const USER_LINK = { address: '10.0.2.15', prefixLength: 24, gateway: '10.0.2.2', nameservers: ['10.0.2.3'] };

/** Whether a `Link.reach` is a port that QEMU forwards. */
export function isForwarded({ address }: Endpoint): boolean {
  return address === '127.0.0.1';
}

/** QEMU's own user networking, which needs no root. Ports are published on `address`. */
export function userNetwork(address: string, egress = false): GuestNetwork {
  return {
    attach: async (_dir, { ports, serve }) => {
      const reach = serve && (await freeLoopbackPort());
      const served = serve && reach ? `,hostfwd=tcp:${reach.address}:${reach.port}-:${serve.port}` : '';
      const forwards = ports.map(({ guest, host }) => `,hostfwd=tcp:${address}:${host}-:${guest}`).join('');
      // restrict=on keeps the guest off the host's loopback and every other address. Forwarded ports still work.
      // Without it the loopback is open too: QEMU has no option for the one without the other.
      const netdev = `user,id=net,restrict=${egress ? 'off' : 'on'},ipv6=off${forwards}${served}`;
      return { ...USER_LINK, netdev, reach };
    },
    release: async () => {},
  };
}
