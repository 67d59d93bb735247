import { invalidField } from '../../resources/errors.js';
import { peerKind } from '../../resources/peer.js';
import { type Globals, openContext } from '../context.js';
import { printRecord } from '../output.js';
import { accessFields, type RemoteOptions, requireKeyFor, withCaRead } from './remote-access.js';
import { merged, writeSpec } from './spec-edits.js';
import { specOf } from './template.js';

interface Options extends Globals, RemoteOptions {
  server?: string[];
  forwardTags?: boolean;
  label?: Record<string, string>;
}

export async function setPeer(options: Options, name: string): Promise<void> {
  const { server: servers, forwardTags, label } = options;
  const access = accessFields(await withCaRead(options));
  const { peers } = (await openContext(options)).client;
  const written = await writeSpec(peers, name, label, (old) => {
    if (!old && !servers) throw invalidField('--server', 'must be given for a new peer');
    if (!old && !access.keyFile && !access.keySecret)
      throw invalidField('--key-file or --key-secret', 'must be given for a new peer');
    if (old && servers) requireKeyFor(servers, old.spec.servers, old.spec, access);
    return specOf(peerKind.spec, { ...merged({ ...old?.spec }, { servers, forwardTags }), ...access });
  });
  printRecord(options.output, peerKind, written);
}
