import type { VNode } from 'preact';
import { useState } from 'preact/hooks';
import type { Session } from '../data/session.js';
import { useWork } from '../parts/dialog.js';
import { PageHead } from '../parts/pieces.js';
import { Failure } from '../parts/states.js';

export function SignIn({ session, notice }: { session: Session; notice: string | undefined }): VNode {
  const { busy, error = notice, run } = useWork();
  const [token, setToken] = useState('');
  const adopt = (event: SubmitEvent): void => {
    event.preventDefault();
    run(async () => {
      if (!/^[!-~]+$/.test(token.trim())) throw new Error('a token is one word of printable ASCII');
      session.adopt(token.trim());
    });
  };
  return (
    <main class="alone">
      <div class="card sign-in">
        <img src="/console/icon.svg" alt="" />
        <PageHead title="Sign in to Weft" />
        <p class="muted">You sign in at {session.cluster.issuer}</p>
        {error !== undefined && <Failure error={error} />}
        <button type="button" class="primary" aria-disabled={busy} onClick={() => run(() => session.begin())}>
          Sign in
        </button>
        <details>
          <summary>Use a token instead</summary>
          <form onSubmit={adopt}>
            <label>
              An API key, or what "weft token" prints
              <input
                type="password"
                autocomplete="off"
                value={token}
                onInput={({ currentTarget }) => setToken(currentTarget.value)}
              />
            </label>
            <button type="submit">Use it</button>
          </form>
        </details>
      </div>
    </main>
  );
}
