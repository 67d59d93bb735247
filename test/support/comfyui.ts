import { randomUUID } from 'node:crypto';
import { json } from 'node:stream/consumers';

const OUTPUT_NODES = ['SaveImage', 'PreviewImage'];
const MOST_STEPS = 100;

/**
 * Stands in for ComfyUI behind Weft's launcher, after its server.py and execution.py: one queue, one job at a time, a
 * history that is empty until the end, and a cache of what an output node gave. An "image" is the JSON of what its
 * sampler was given. A prompt that is a key of `tricks` has that function run first; it may give a history entry.
 */
export class ComfyUiStandIn {
  queue = [];
  running;
  history = new Map();
  files = new Map();
  /** Each ended job's prompt, and how it ended. */
  ended = [];
  tricks = new Map();
  /** By `METHOD /path`, what answers in its place. */
  overrides = new Map();
  #cache = new Map();

  constructor(
    private readonly key,
    private readonly checkpoints,
  ) {}

  handle = async (request, response) => {
    const { pathname, searchParams } = new URL(request.url, 'http://replica');
    const send = (status, body = undefined) => response.writeHead(status).end(JSON.stringify(body));
    if (pathname === '/weft/health') return send(200);
    if (request.headers.authorization !== `Bearer ${this.key}`) return send(401);
    const body = request.method === 'POST' ? await json(request) : undefined;
    const route = `${request.method} ${pathname.replace(/^\/history\/.*/, '/history/ID')}`;
    if (this.overrides.has(route)) return this.overrides.get(route)(response, request);
    switch (route) {
      case 'POST /prompt':
        return send(...this.#submit(body));
      case 'GET /history/ID': {
        const id = pathname.slice('/history/'.length);
        return send(200, this.history.has(id) ? { [id]: this.history.get(id) } : {});
      }
      case 'HEAD /view':
      case 'GET /view': {
        const file = this.files.get(`${searchParams.get('type')}/${searchParams.get('filename')}`);
        if (!file) return send(404);
        const preview = searchParams.get('preview');
        const bytes = preview ? Buffer.from(JSON.stringify({ ...JSON.parse(file), preview })) : file;
        return response.writeHead(200, { 'content-length': bytes.length }).end(bytes);
      }
      case 'POST /queue':
        this.queue = this.queue.filter(({ id }) => !body.delete.includes(id));
        return send(200);
      case 'POST /interrupt':
        if (!body.prompt_id || body.prompt_id === this.running?.id) this.running?.interrupt();
        return send(200);
      case 'POST /history':
        for (const id of body.delete) this.history.delete(id);
        return send(200);
      case 'DELETE /weft/results':
        for (const name of this.files.keys()) if (name.includes(`/${searchParams.get('job')}`)) this.files.delete(name);
        return send(204);
      default:
        return send(404);
    }
  };

  #submit({ prompt: workflow, prompt_id: id = randomUUID() }) {
    const node_errors = {};
    for (const [node, { class_type, inputs }] of Object.entries(workflow)) {
      const refuse = (input_name, type, message, details) => {
        node_errors[node] = { class_type, errors: [{ type, message, details, extra_info: { input_name } }] };
      };
      if (class_type === 'NotInstalled') {
        const error = { type: 'missing_node_type', message: `Node '${class_type}' not found.`, details: '' };
        return [400, { error, node_errors }];
      }
      if ('ckpt_name' in inputs && !this.checkpoints.includes(inputs.ckpt_name))
        refuse('ckpt_name', 'value_not_in_list', 'Value not in list', `ckpt_name: '${inputs.ckpt_name}' not in []`);
      if (inputs.steps > MOST_STEPS) refuse('steps', 'value_bigger_than_max', 'Value bigger than max', 'steps');
    }
    const error = {
      type: 'prompt_outputs_failed_validation',
      message: 'Prompt outputs failed validation',
      details: '',
    };
    if (Object.keys(node_errors).length > 0) return [400, { error, node_errors }];
    this.queue.push({ id, workflow });
    void this.#work();
    return [200, { prompt_id: id, number: 0, node_errors }];
  }

  async #work() {
    while (!this.running && this.queue.length > 0) {
      const { id, workflow } = this.queue.shift();
      const given = givenTo(workflow);
      const interrupted = new Promise((resolve) => {
        this.running = { id, prompt: given.prompt, interrupt: () => resolve(endedWith('execution_interrupted', {})) };
      });
      const entry =
        (await Promise.race([interrupted, this.tricks.get(given.prompt)?.()])) ?? this.#save(workflow, given);
      this.history.set(id, entry);
      this.ended.push([given.prompt, entry.status.messages.at(-1)[0]]);
      this.running = undefined;
    }
  }

  #save(workflow, given) {
    const outputs = {};
    for (const [node, { class_type, inputs }] of Object.entries(workflow)) {
      if (!OUTPUT_NODES.includes(class_type)) continue;
      const type = class_type === 'SaveImage' ? 'output' : 'temp';
      const signature = JSON.stringify([given, inputs]);
      const write = (_, index) => {
        const filename = `${inputs.filename_prefix ?? 'ComfyUI_temp'}_${String(this.files.size).padStart(5, '0')}_.png`;
        this.files.set(`${type}/${filename}`, Buffer.from(JSON.stringify({ ...given, index })));
        return { filename, subfolder: '', type };
      };
      outputs[node] = this.#cache.get(signature) ?? { images: Array.from({ length: given.batch }, write) };
      this.#cache.set(signature, outputs[node]);
    }
    return endedWith('execution_success', {}, outputs);
  }
}

function givenTo(workflow) {
  const { inputs } = Object.values(workflow).find(({ class_type }) => class_type === 'KSampler');
  const behind = (input) => workflow[inputs[input][0]].inputs;
  const { width, height, batch_size: batch } = behind('latent_image');
  return {
    checkpoint: behind('model').ckpt_name,
    prompt: behind('positive').text,
    negative: behind('negative').text,
    size: `${width}x${height}`,
    batch,
    seed: inputs.seed,
    steps: inputs.steps,
  };
}

/** A history entry. */
export function endedWith(event, data, outputs = {}) {
  const completed = event === 'execution_success';
  const messages = [
    ['execution_start', {}],
    [event, data],
  ];
  return { outputs, status: { status_str: completed ? 'success' : 'error', completed, messages } };
}
