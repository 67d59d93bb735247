import { admit } from '../control/admission.js';
import type { Answer, WriteRequest } from '../control/commands.js';
import { NotApplied } from '../raft-view/group-commit.js';
import type { Office } from '../raft-view/office.js';
import type { Keyring } from '../runtime/secrets.js';
import { pause } from '../runtime/waiting.js';

/** How long a write is held while there is no leader. */
const HOLD_MS = 4000;

export type WritePath = (request: WriteRequest) => Promise<Answer>;

export function createWritePath(office: Office, keyring: Keyring): WritePath {
  return async (request) => {
    const deadline = AbortSignal.timeout(HOLD_MS);
    for (;;) {
      try {
        if (!office.term) throw new NotApplied('there is no leader');
        return await admit(office.term, request, keyring, deadline);
      } catch (error) {
        if (!(error instanceof NotApplied) || deadline.aborted) throw error;
        await pause(25, deadline);
      }
    }
  };
}
