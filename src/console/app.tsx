// From a loaded page to a signed-in one.

import type { VNode } from 'preact';
import { useEffect, useMemo, useState } from 'preact/hooks';
import { messageOf } from '../resources/errors.js';
import { wellKnownSchema } from '../resources/messages.js';
import { Api } from './data/api.js';
import { ApiContext } from './data/context.js';
import { Session } from './data/session.js';
import { SignIn } from './pages/sign-in.js';
import { Failure, Loading } from './parts/states.js';
import { Shell } from './shell.js';

function SignedIn({ session }: { session: Session }): VNode {
  const api = useMemo(() => new Api(session), [session]);
  return (
    <ApiContext.Provider value={api}>
      <Shell session={session} />
    </ApiContext.Provider>
  );
}

export function App(): VNode {
  const [{ session, notice }, setState] = useState<{ session?: Session; notice?: string | undefined }>({});
  useEffect(() => {
    const open = async (): Promise<void> => {
      const response = await fetch('/.well-known/weft', { signal: AbortSignal.timeout(10_000) });
      const show = (why?: string): void => setState({ session: opened, notice: why });
      const opened = new Session(wellKnownSchema.parse(await response.json()), show);
      show(await opened.finish().then(() => undefined, messageOf));
    };
    open().catch((error) => setState({ notice: `the gateway does not answer (${messageOf(error)}): reload the page` }));
  }, []);
  if (!session) return <main class="alone">{notice ? <Failure error={notice} /> : <Loading what="Weft" />}</main>;
  return session.signedIn ? <SignedIn session={session} /> : <SignIn session={session} notice={notice} />;
}
