import { type Image, imageKind } from '../resources/image.js';
import { Collection } from './collection.js';
import type { CallOptions, Transport } from './transport.js';

export class Images extends Collection<typeof imageKind> {
  constructor(transport: Transport, project: string) {
    super(transport, imageKind, project);
  }

  /** `open` gives an uncompressed tar: an OCI layout, or what `docker save` writes. It is called again for each retry. */
  import(name: string, open: () => AsyncIterable<Uint8Array>, { signal }: CallOptions = {}): Promise<Image> {
    return this.transport.json({
      method: 'PUT',
      path: `${this.pathOf(name)}/archive`,
      upload: { type: 'application/x-tar', open },
      signal,
    });
  }
}
