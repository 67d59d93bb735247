import type { Launch } from '../resources/guest.js';
import type { Endpoint } from '../runtime/listen.js';

/** One guest's way onto the network. */
export interface Link {
  /** The value of QEMU's -netdev, with the id "net". */
  netdev: string;
  /** The tap that `netdev` names, for a QEMU that may not open it itself. */
  tap?: string;
  mac?: string;
  address: string;
  prefixLength: number;
  gateway: string;
  nameservers: string[];
  /** Where this host, and nobody else, reaches the port of a replica. */
  reach?: Endpoint | undefined;
}

export interface GuestNetwork {
  /** `dir` is the guest's folder. */
  attach(dir: string, launch: Launch): Promise<Link>;
  /** Told every address of every appliance, where it can keep guests from their ports. */
  closeAppliances?(addresses: readonly string[]): Promise<void>;
  /** Called once the process is gone, perhaps more than once. */
  release(dir: string): Promise<void>;
}
