// A private network: this process's own namespace holds the bridge and the clients, and each machine has one more.
import { readFileSync } from 'node:fs';
import { runProgram } from '../../src/runtime/processes.js';
import { pollUntil } from '../../src/runtime/waiting.js';
import { launch } from '../support/cli.js';

const BRIDGE = 'weft0';

function ip(machine, ...lines) {
  return runProgram([...machine.enter, 'ip', '-batch', '-'], { input: `${lines.join('\n')}\n` });
}

/** The kernel looks up its own addresses before any rule, unless that lookup is moved back. */
const RULES_FIRST = ['rule add pref 1000 lookup local', 'rule del pref 0'];

export async function requireEmptyNamespace() {
  const links = JSON.parse(await runProgram(['ip', '-json', 'link']));
  if (links.some(({ ifname, flags }) => ifname !== 'lo' && flags.includes('UP'))) {
    throw new Error(
      'this suite needs an empty network namespace: use "npm run test:manual", "test:faults", "test:deployed" or "test:long"',
    );
  }
}

export async function createNetwork(scope) {
  await requireEmptyNamespace();
  const clients = { name: 'clients', address: '10.99.0.1', enter: [] };
  await ip(
    clients,
    'link set lo up',
    `link add ${BRIDGE} type bridge`,
    `address add 10.99.0.1/24 dev ${BRIDGE}`,
    `link set ${BRIDGE} up`,
    ...RULES_FIRST,
  );
  const cuts = [];
  const heal = async () => {
    for (const [machine, rule] of cuts.splice(0)) await ip(machine, `rule del ${rule}`);
  };
  scope.defer(() => ip(clients, `link del ${BRIDGE}`, 'rule add pref 0 lookup local', 'rule del pref 1000'));

  async function addMachine(name, lastByte) {
    const holder = launch(scope, [
      'setpriv',
      '--pdeathsig',
      'KILL',
      'unshare',
      '--net',
      'sh',
      '-c',
      'echo ready; exec sleep infinity',
    ]);
    if (!(await pollUntil(() => holder.stdout !== '', 10_000))) throw new Error(`no namespace: ${holder.stderr}`);
    const { pid } = holder.child;
    const machine = { name, pid, address: `10.99.0.${lastByte}`, enter: ['nsenter', `--net=/proc/${pid}/ns/net`] };
    await ip(clients, `link add v${pid} type veth peer name eth0 netns ${pid}`, `link set v${pid} master ${BRIDGE} up`);
    scope.defer(() => ip(clients, `link del v${pid}`));
    await ip(
      machine,
      'link set lo up',
      `address add ${machine.address}/24 dev eth0`,
      'link set eth0 up',
      ...RULES_FIRST,
    );
    return machine;
  }

  /** Drops what `from` sends to `to` where it arrives, so the sender hears nothing, not even an error. */
  async function cut(from, to, { port } = {}) {
    const rule = `pref 10 from ${from.address} to ${to.address} ${port ? `ipproto tcp dport ${port}` : ''} blackhole`;
    cuts.push([to, rule]);
    await ip(to, `rule add ${rule}`);
  }

  async function separate(some, others) {
    for (const one of some) await Promise.all(others.flatMap((other) => [cut(one, other), cut(other, one)]));
  }

  /** Bytes that the machine's kernel still holds for connections to `port`. */
  function unsentBytes(machine, port) {
    const rows = readFileSync(`/proc/${machine.pid}/net/tcp`, 'utf8').trim().split('\n').slice(1);
    const fields = rows.map((row) =>
      row
        .trim()
        .split(/[\s:]+/)
        .map((field) => Number.parseInt(field, 16)),
    );
    return fields.reduce(
      (sum, [, , , , remotePort, state, unsent]) => sum + (remotePort === port && state === 1 ? unsent : 0),
      0,
    );
  }

  return { clients, addMachine, cut, separate, heal, unsentBytes };
}
