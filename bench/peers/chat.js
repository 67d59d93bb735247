// A provider that gives one small chat answer, and the load that asks for it.
import assert from 'node:assert/strict';
import { Agent, request } from 'undici';
import { fromDebian } from './programs.js';
import { CORES, until } from './stage.js';
import { wrk } from './wrk.js';

export const CHAT_PATH = '/v1/chat/completions';
export const QUESTION = JSON.stringify({ model: 'small', messages: [{ role: 'user', content: 'Say hello.' }] });
export const USAGE = { prompt_tokens: 11, completion_tokens: 7, total_tokens: 18 };
export const ANSWER = JSON.stringify({
  id: 'chatcmpl-1',
  object: 'chat.completion',
  created: 1_700_000_000,
  model: 'small',
  choices: [{ index: 0, message: { role: 'assistant', content: 'Hello! How can I help?' }, finish_reason: 'stop' }],
  usage: USAGE,
});

/** `http` is the inside of that block of its config. */
export async function startNginx(stage, name, http, options) {
  const folders = ['client_body', 'proxy', 'fastcgi', 'uwsgi', 'scgi'];
  const config = stage.write(
    `${name}.conf`,
    `daemon off; master_process off; pid ${name}.pid; error_log stderr;
    events { worker_connections 8192; }
    http {
      access_log off; keepalive_requests 1000000000; keepalive_timeout 600s;
      ${folders.map((each) => `${each}_temp_path ${name}-${each};`).join(' ')}
      ${http}
    }`,
  );
  const nginx = await fromDebian('nginx', 'nginx', 'usr/sbin/nginx');
  return stage.start(name, [nginx, '-e', 'stderr', '-p', stage.dir, '-c', config], options);
}

/** Gives its address and port. */
export async function startProvider(stage) {
  const at = `${stage.address()}:8080`;
  const server = `server { listen ${at} backlog=4096; default_type application/json; return 200 '${ANSWER}'; }`;
  await startNginx(stage, 'provider', server, { core: CORES.load });
  await until('the provider', async () => (await fetch(`http://${at}`)).text(), 30_000);
  return at;
}

export async function addModel({ client }, project, provider) {
  await client.models(project).put('small', { spec: { external: { url: `http://${provider}/v1` } } });
}

export async function ask(url, { ca, token }) {
  const dispatcher = new Agent({ connect: { ca } });
  try {
    const headers = { authorization: `Bearer ${token}`, 'content-type': 'application/json' };
    const { statusCode, body } = await request(url, { dispatcher, method: 'POST', headers, body: QUESTION });
    return { status: statusCode, text: await body.text() };
  } finally {
    await dispatcher.destroy();
  }
}

export async function checkAnswer(url, access) {
  assert.deepEqual(await ask(url, access), { status: 200, text: ANSWER });
  return true;
}

export function chatLoad(stage, url, token, options) {
  const headers = { Authorization: `Bearer ${token}`, 'Content-Type': 'application/json' };
  return wrk(stage, url, { headers, script: `wrk.method = "POST"\nwrk.body = [==[${QUESTION}]==]\n`, ...options });
}
