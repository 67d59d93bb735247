import { z } from 'zod';
import { WeftError } from '../resources/errors.js';
import { tryLock } from '../runtime/file-lock.js';
import { readState, writeState } from '../runtime/files.js';

const REFRESH_AHEAD_MS = 60_000;

const loginSchema = z.object({
  issuer: z.string(),
  clientId: z.string(),
  audience: z.string(),
  token: z.string(),
  expiresAt: z.number(),
  refreshToken: z.string().optional(),
});

export type Login = z.output<typeof loginSchema>;

export function readLogin(file: string): Promise<Login | undefined> {
  return readState(file, loginSchema);
}

export function saveLogin(file: string, login: Login): Promise<void> {
  return writeState(file, login);
}

/** The saved token, refreshed first if it is about to expire. */
export async function currentToken(file: string): Promise<string> {
  const isGood = (login: Login): boolean => login.expiresAt - Date.now() > REFRESH_AHEAD_MS;
  const saved = await readLogin(file);
  if (saved && isGood(saved)) return saved.token;
  // A refresh token works once, so commands that run side by side take turns.
  const lock = process.platform === 'linux' ? await tryLock(`${file}.lock`, 15) : undefined;
  try {
    const login = await readLogin(file);
    if (!login) throw new WeftError('unauthenticated', 'you are not signed in: run "weft login"');
    if (isGood(login)) return login.token;
    const { refreshLogin } = await import('./oidc.js');
    // With the issuer away, a token is still good to its last second.
    const renewed = await refreshLogin(login).catch((error) =>
      login.expiresAt > Date.now() ? login : Promise.reject(error),
    );
    await saveLogin(file, renewed);
    return renewed.token;
  } finally {
    await lock?.stop();
  }
}
