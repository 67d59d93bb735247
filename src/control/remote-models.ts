import { isDeepStrictEqual } from 'node:util';
import type { Draft } from '../raft-view/draft.js';
import type { GroupCommit } from '../raft-view/group-commit.js';
import { changesTo } from '../raft-view/history.js';
import type { State } from '../raft-view/state.js';
import { invalidField, listSome, messageOf, quote } from '../resources/errors.js';
import { SYSTEM_PROJECT } from '../resources/image.js';
import { peerKind } from '../resources/peer.js';
import { keySecretId, type RemoteAccess } from '../resources/remote.js';
import { recordId, type Tables } from '../resources/stored.js';
import type { StoredModel } from '../resources/stored-model.js';
import { certificatesIn } from '../runtime/pem.js';
import { startLoop } from '../runtime/waiting.js';
import type { LeaderOptions } from './leader-options.js';
import { isRestoring } from './restore.js';
import { type KindRules, revise } from './revise.js';

const KEY_FILE_CHECK_MS = 1000;
const RETRY_MS = 1000;
const AT_REST_MS = 86_400_000;

/** A key file is not looked for: it may come later, and each agent has its own. */
function checkAccess(state: State, field: string, access: RemoteAccess, project?: string): void {
  const { ca, keySecret } = access;
  try {
    if (ca) certificatesIn(ca, 'it');
  } catch (error) {
    throw invalidField(`${field}.ca`, messageOf(error));
  }
  const id = keySecretId(access, project);
  if (!id || !keySecret) return;
  const keys = state.get('secrets', id)?.row.status.keys;
  if (!keys) throw invalidField(`${field}.keySecret`, `there is no secret ${id}`);
  if (!keys.includes(keySecret.key))
    throw invalidField(
      `${field}.keySecret.key`,
      `secret ${id} has no key ${quote(keySecret.key)}; its keys are: ${listSome(keys)}`,
    );
}

/** For a model that is external or a peer's: checks what it names, and gives it its first status. */
export function admitRemote(state: State, row: StoredModel, old: StoredModel | undefined): StoredModel {
  const { external, peer } = row.spec;
  const isSame = old && isDeepStrictEqual([external, peer], [old.spec.external, old.spec.peer]);
  if (external && !isSame) checkAccess(state, 'spec.external', external, row.project);
  if (peer && !state.get('peers', peer.name))
    throw invalidField('spec.peer.name', `there is no peer ${quote(peer.name)}`);
  const first = peer
    ? `peer ${peer.name} has not been asked yet`
    : (external?.keyFile ?? external?.keySecret) && 'its key has not been read yet';
  const { phase, reason } = isSame ? old.status : ({ phase: first ? 'Starting' : 'Ready', reason: first } as const);
  const { observedGeneration, createdAt } = row.status;
  return { ...row, status: { observedGeneration, createdAt, phase, reason, ready: 0, replicas: 0 } };
}

/** The external models and the peers whose key is in `secret`. */
export function remoteUsersOf(state: State, secret: Tables['secrets']): string[] {
  const id = recordId(secret);
  // Any member of the secret's project can get this answer.
  const showsAll = secret.project === SYSTEM_PROJECT;
  const models = state
    .find('models', 'remote', 'yes')
    .filter(({ row }) => row.spec.external && keySecretId(row.spec.external, row.project) === id)
    .map(({ id, row }) => (showsAll || row.project === secret.project ? `model ${id}` : "another project's model"));
  const peers = state
    .all('peers')
    .filter(({ row }) => keySecretId(row.spec) === id)
    .map(({ id }) => (showsAll ? `peer ${id}` : 'a peer'));
  return [...new Set([...models, ...peers])];
}

export const peerRules: KindRules<Tables['peers']> = {
  admit: (state, incoming, old) => {
    const row = revise(peerKind, incoming, old);
    if (old?.generation === row.generation) return { ...row, status: old.status };
    checkAccess(state, 'spec', row.spec);
    const { observedGeneration, createdAt } = row.status;
    return { ...row, status: { observedGeneration, createdAt, phase: 'Unknown' } };
  },
  usedBy: (state, { name }) => state.find('models', 'peer', name).map(({ id }) => `model ${id}`),
};

/** Keeps the status of peers, and of the models that are external or a peer's, for one term of office. */
export function controlRemotes(term: GroupCommit, { view, remotes, log }: LeaderOptions): void {
  const { signal } = term;
  // What `remotes` knows is about the view, and the draft may be a write ahead of that.
  const showModel = (draft: Draft, id: string): void => {
    const [row, seen] = [draft.get('models', id)?.row, view.get('models', id)?.row];
    if (!row || row.spec.profiles || row.internal.tag !== seen?.internal.tag || !remotes.isKnown(seen)) return;
    const reason = remotes.troubleOf(seen);
    const phase = reason ? 'Unavailable' : 'Ready';
    if (phase !== row.status.phase || reason !== row.status.reason)
      draft.put('models', id, { ...row, status: { ...row.status, phase, reason } });
  };
  const showPeer = (draft: Draft, id: string): void => {
    const row = draft.get('peers', id)?.row;
    const status = remotes.statusOfPeer(id);
    if (!row || !status || row.internal.tag !== view.get('peers', id)?.row.internal.tag) return;
    const { observedGeneration, createdAt } = row.status;
    draft.put('peers', id, { ...row, status: { observedGeneration, createdAt, ...status } });
  };

  let timer: NodeJS.Timeout | undefined;
  const wakeIn = (ms: number): void => {
    clearTimeout(timer);
    timer = setTimeout(loop.wake, ms).unref();
  };
  const pass = async (): Promise<void> => {
    if (isRestoring(view)) return;
    const [models, peers] = [view.find('models', 'remote', 'yes'), view.all('peers')];
    if (models.some(({ row }) => row.spec.external?.keyFile) || peers.some(({ row }) => row.spec.keyFile))
      wakeIn(KEY_FILE_CHECK_MS);
    await Promise.all([
      ...peers.map(({ id }) => term.reconcile((draft) => showPeer(draft, id))),
      ...models.map(({ id }) => term.reconcile((draft) => showModel(draft, id))),
    ]);
  };
  const onError = (error: unknown): void => {
    log.warn({ cause: messageOf(error) }, 'cannot record the state of external models and peers');
    wakeIn(RETRY_MS);
  };
  const loop = startLoop(pass, { everyMs: AT_REST_MS, signal, onError });
  const stops = [
    remotes.changed.listen(loop.wake),
    view.changed.listen((commit) => {
      if (
        !commit ||
        commit.changes.some(({ table }) => ['peers', 'secrets', 'restores'].includes(table)) ||
        changesTo('models', commit).some(({ after }) => after && !after.row.spec.profiles)
      )
        loop.wake();
    }),
  ];
  signal.addEventListener('abort', () => {
    clearTimeout(timer);
    for (const stop of stops) stop();
  });
}
