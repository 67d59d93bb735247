// What the options say of the way to a provider or a peer.

import { invalidField } from '../../resources/errors.js';
import type { Peer } from '../../resources/peer.js';
import { readRequired } from '../../runtime/files.js';

/** What `withRemoteAccess` in syntax/models.ts parses, once `withCaRead` has put the file's text in `ca`. */
export type RemoteOptions = Pick<Peer['spec'], 'keyFile' | 'keySecret' | 'ca'>;

export async function withCaRead<Options extends RemoteOptions>(options: Options): Promise<Options> {
  return options.ca === undefined ? options : { ...options, ca: await readRequired(options.ca, '--ca') };
}

/** To be spread over the old ones. A key of either kind takes the place of both. */
export function accessFields({ keyFile, keySecret, ca }: RemoteOptions): RemoteOptions {
  return { ...((keyFile || keySecret) && { keyFile, keySecret }), ...(ca !== undefined && { ca }) };
}

/** A key must not follow a changed URL to another server unless the user says so. */
export function requireKeyFor(
  urls: readonly string[],
  oldUrls: readonly string[],
  old: RemoteOptions,
  given: RemoteOptions,
): void {
  const known = oldUrls.map((url) => new URL(url).origin);
  const stranger = urls.map((url) => new URL(url).origin).find((origin) => !known.includes(origin));
  if (stranger && (old.keyFile || old.keySecret) && !given.keyFile && !given.keySecret)
    throw invalidField('--key-file or --key-secret', `must be given again, since the key would go to ${stranger}`);
}
