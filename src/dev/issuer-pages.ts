// The embedded issuer's pages. oidc-provider's own load a font from the internet.
import { html, raw } from 'hono/html';

type Markup = ReturnType<typeof html>;

function page(title: string, content: Markup): string {
  return String(html`<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>${title}</title>
<style>
:root { color-scheme: light dark } body { font: 1rem/1.5 system-ui; max-width: 26rem; margin: 4rem auto; padding: 0 1rem }
input, button { font: inherit; display: block; width: 100%; box-sizing: border-box; margin: .25rem 0 1rem; padding: .5rem }
</style>
<h1>${title}</h1>${content}</html>`);
}

/** `form` is oidc-provider's own markup. */
export function codeEntryPage(form: string, failed: boolean): string {
  const prompt = failed ? 'That code is wrong or has expired. Try again.' : 'Enter the code that "weft login" shows.';
  return page('Sign in to Weft', html`<p>${prompt}</p>${raw(form)}<button form="op.deviceInputForm">Continue</button>`);
}

export function codeConfirmPage(form: string, code: string): string {
  return page(
    'Sign in to Weft',
    html`<p>Does your terminal show <b>${code}</b>?</p>${raw(form)}<button form="op.deviceConfirmForm" autofocus>Yes, continue</button>`,
  );
}

export function signInPage(action: string, groups: string): string {
  return page(
    'Sign in to Weft',
    html`<p>This is the dev issuer: it has no passwords, and you can be anyone.</p>
<form method="post" action="${action}">
<label>Name <input name="login" value="developer" required maxlength="200" autofocus></label>
<label>Groups, separated by spaces <input name="groups" value="${groups}"></label>
<p>Try weft:admin, or weft:project:default:ROLE with admin, member or viewer.</p>
<button>Sign in</button></form>`,
  );
}

export function messagePage(title: string, message: string): string {
  return page(title, html`<p>${message}</p>`);
}
