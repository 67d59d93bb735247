// New microVMs, one to a request, on 1,000 hosts. The answer comes when the claim is committed. Meanwhile the hosts get
// their desired state, and report their guests as booting. If they run at once, each microVM is written a second time.
import { growHosts } from '../simulated-hosts.js';
import { writeRate } from './record-load.js';
import { until } from './stage.js';
import { startWeft } from './weft.js';
import { wrk } from './wrk.js';

const HOSTS = 1000;
/** Room for all that the rounds create, of which none is deleted. */
const VCPU = 256;
const GPU = 'nvidia-h200';
const CARDS = Array.from({ length: 8 }, (_, n) => ({ type: GPU, address: `0000:1${n}:00.0`, numaNode: n >> 2 }));
const sizesOf = (number) => ({ vcpu: VCPU, gpus: number % 5 === 0 ? CARDS : [] });

/** Every two-hundredth asks for a GPU. */
const CREATES = `
local run, sent
function init(args) run, sent = args[1], 0 end
function request()
  sent = sent + 1
  local flavor = sent % 200 == 0 and "gpu" or "tiny"
  local body = '{"spec":{"image":"busybox","flavor":"' .. flavor .. '","ports":[80]}}'
  return wrk.format("PUT", "/api/v1/projects/acme/microvms/" .. run .. "-" .. sent, nil, body)
end`;

function createMicroVms(stage, { dcs: [dc], token }, seconds) {
  const args = [`r${crypto.randomUUID().slice(0, 8)}`];
  return wrk(stage, dc.origin, { seconds, headers: { authorization: `Bearer ${token}` }, script: CREATES, args });
}

/** Waits for the hosts' reports, and gives the number of microVMs. */
export async function allRunning({ dcs: [dc] }) {
  const inPhase = async (phase) => (await dc.metric(`weft_microvms{phase="${phase}"}`)) || 0;
  await until('the hosts to report', async () => (await inPhase('Starting')) === 0);
  if ((await inPhase('Pending')) > 0) throw new Error('the hosts are full: use fewer or shorter rounds');
  return inPhase('Running');
}

/** Compares the records with what the hosts were told. */
async function checkClaims({ client }, hosts, answered) {
  const hostOf = new Map();
  for (const { name, desired, inventory, dropped } of hosts) {
    const launches = desired.assignments.map(({ instance }) => instance.launch);
    const held = launches.flatMap(({ gpus, ports }) => [...gpus, ...ports.map(({ host }) => host)]);
    if (dropped > 0) throw new Error(`${name} lost its session`);
    if (new Set(held).size < held.length) throw new Error(`${name} has given a GPU or a port twice`);
    if (launches.reduce((sum, { vcpu }) => sum + vcpu, 0) > inventory.vcpu) throw new Error(`${name} is overfilled`);
    for (const { instance } of desired.assignments) hostOf.set(instance.id, name);
  }
  const { items: vms } = await client.microvms('acme').list();
  const wrong = vms.find(
    ({ spec, status }) =>
      !status.host ||
      hostOf.get(status.instance) !== status.host ||
      (status.gpus?.length ?? 0) !== Number(spec.flavor === 'gpu'),
  );
  if (wrong) throw new Error(`${wrong.name} lacks its claim: ${JSON.stringify(wrong.status)}`);
  if (vms.length < answered || vms.length !== hostOf.size)
    throw new Error(`${answered} were answered, ${vms.length} are stored, and the hosts have ${hostOf.size}`);
}

export async function* contests(stage) {
  const weft = await startWeft(stage);
  const [dc] = weft.dcs;
  await weft.client.flavors.put('gpu', { spec: { vcpu: 1, ram: '128Mi', gpu: 1, gpuType: GPU } });
  await weft.client.projects.put('acme', { spec: { quota: { vcpu: HOSTS * VCPU, gpus: { [GPU]: HOSTS * 8 } } } });
  const hosts = [];
  await growHosts(stage, { ...weft, address: dc.address }, hosts, HOSTS, sizesOf);
  await until('the hosts', async () => (await dc.metric('weft_hosts{phase="Ready"}')) === HOSTS);
  let answered = 0;
  const place = async (seconds, slowBoots) => {
    if (slowBoots) for (const host of hosts) host.holdBoots();
    const result = await createMicroVms(stage, weft, seconds);
    if (slowBoots) for (const host of hosts) host.finishBoots();
    answered += result.requests;
    await allRunning(weft);
    return result;
  };
  yield {
    work: 'Placing microVMs end to end, on 1,000 hosts',
    entrants: {
      Weft: (seconds) => place(seconds, true),
      "Weft's own writes": (seconds) => writeRate(stage, weft, seconds),
      'Weft, with guests that run at once': (seconds) => place(seconds, false),
    },
    warmUpSeconds: 20,
    target: { entrant: "Weft's own writes", ratio: 0.5 },
    check: () => checkClaims(weft, hosts, answered),
  };
}
