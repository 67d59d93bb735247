// DNS over UDP. Every server has the zone of a one-DC cluster, counts its answers for its metrics, and logs no query.
import { deepEqual } from 'node:assert/strict';
import { randomBytes, randomInt } from 'node:crypto';
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { Packet } from 'dns2';
import { dnsperf, writeQueries } from './dnsperf.js';
import { fromConda, fromDebian } from './programs.js';
import { until } from './stage.js';
import { startWeft } from './weft.js';

const ZONE = 'weft.internal';
const SERVICE = `_weft._tcp.${ZONE}`;
const PORT = 7053;
const COOKIE = 10;
/** Several times what any entrant caches, so that none can learn the random queries. */
const DISTINCT_QUERIES = 200_000;

function zoneFile(address) {
  return `$ORIGIN ${ZONE}.
$TTL 5
@ SOA weft-a hostmaster 1 3600 600 86400 5
@ NS weft-a
_weft._tcp SRV 0 33 7443 weft-a
weft-a A ${address}
api A ${address}
`;
}

/** Each gives `{ address, service? }`, where `service` is its name for the SRV record, if that is not Weft's. */
const SERVERS = {
  async Weft(stage) {
    return { address: (await startWeft(stage)).dcs[0].address };
  },

  async CoreDNS(stage) {
    const address = stage.address();
    const corefile = `${ZONE}:${PORT} {
      bind ${address}
      prometheus ${address}:9153
      file ${stage.write('coredns/zone', zoneFile(address))}
    }`;
    stage.start('coredns', [await fromConda('coredns'), '-conf', stage.write('coredns/Corefile', corefile)]);
    return { address };
  },

  async Knot(stage) {
    const address = stage.address();
    const dir = `${stage.dir}/knot`;
    const settings = `server:
  rundir: ${dir}
  listen: ${address}@${PORT}
  udp-workers: 1
  tcp-workers: 1
  background-workers: 1
database:
  storage: ${dir}
template:
  - id: default
    global-module: mod-stats
zone:
  - domain: ${ZONE}
    file: ${stage.write('knot/zone', zoneFile(address))}
`;
    const knotd = await fromDebian('knotd', 'knot', 'usr/sbin/knotd');
    stage.start('knot', [knotd, '--config', stage.write('knot/knot.conf', settings)]);
    return { address };
  },

  async Consul(stage) {
    const address = stage.address();
    const settings = {
      server: true,
      bootstrap: true,
      node_name: 'weft-a',
      data_dir: 'consul/data',
      bind_addr: address,
      client_addr: address,
      ports: { dns: PORT, http: -1, serf_wan: -1 },
      domain: ZONE,
      dns_config: {
        use_cache: true,
        node_ttl: '5s',
        service_ttl: { '*': '5s' },
        enable_additional_node_meta_txt: false,
      },
      services: [{ name: 'weft', port: 7443, weights: { passing: 33, warning: 1 } }],
      disable_update_check: true,
      disable_host_node_id: true,
      log_level: 'warn',
    };
    const file = stage.write('consul/settings.json', JSON.stringify(settings));
    stage.start('consul', [await fromConda('consul'), 'agent', '-config-file', file]);
    return { address, service: `_weft._tcp.service.${ZONE}` };
  },
};

/** Written by hand: the codec is too slow for this many, and has no cookies. */
function srvQuery(name, cookie) {
  const labels = name.split('.').flatMap((label) => [label.length, ...Buffer.from(label)]);
  const option = cookie ? [0, 0, 41, 4, 208, 0, 0, 0, 0, 0, 12, 0, COOKIE, 0, 8, ...cookie] : [];
  return Buffer.from([0, 1, 0, 0, 0, 1, 0, 0, 0, 0, 0, cookie ? 1 : 0, ...labels, 0, 0, 33, 0, 1, ...option]);
}

async function ask(address, query) {
  const socket = createSocket('udp4');
  try {
    socket.send(query, PORT, address);
    const [reply] = await once(socket, 'message', { signal: AbortSignal.timeout(1000) });
    return Packet.parse(reply);
  } finally {
    socket.close();
  }
}

async function checkAnswer({ address }, query, rcode) {
  const { header, questions, answers, authorities, additionals } = await ask(address, query);
  const exists = rcode === 'NOERROR';
  deepEqual(
    {
      header: [header.rcode, header.aa, header.tc],
      questions,
      answers: answers.map(({ ttl, weight, port, target }) => [ttl, weight, port, target.split('.')[0].toLowerCase()]),
      glue: additionals.flatMap((record) => record.address ?? []),
      soa: authorities.some(({ type }) => type === Packet.TYPE.SOA),
    },
    {
      header: [Packet.RCODE[rcode], 1, 0],
      questions: Packet.parse(query).questions,
      answers: exists ? [[5, 33, 7443, 'weft-a']] : [],
      glue: exists ? [address] : [],
      soa: !exists,
    },
  );
  return true;
}

const mixCase = (name) => name.replace(/[a-z]/g, (letter) => (randomInt(2) ? letter.toUpperCase() : letter));
const many = (make) => Array.from({ length: DISTINCT_QUERIES }, make);

const CONTESTS = [
  {
    work: 'SRV answers',
    names: ['Weft', 'CoreDNS', 'Knot', 'Consul'],
    ratio: 2.2,
    rcode: 'NOERROR',
    // More than one, or dnsperf spends its time going back to the start of the file.
    queries: (service) => new Array(10_000).fill(srvQuery(service)),
  },
  {
    work: 'SRV answers, random case and cookies',
    names: ['Weft', 'CoreDNS', 'Knot'],
    ratio: 1.5,
    rcode: 'NOERROR',
    queries: (service) => many(() => srvQuery(mixCase(service), randomBytes(8))),
  },
  {
    work: 'Random names that do not exist',
    names: ['Weft', 'CoreDNS', 'Knot'],
    ratio: 1.5,
    rcode: 'NXDOMAIN',
    queries: () => many(() => srvQuery(`${randomBytes(randomInt(4, 12)).toString('hex')}.${ZONE}`)),
  },
];

export async function* contests(stage, wants) {
  const servers = new Map();
  for (const [name, start] of Object.entries(SERVERS).filter(([name]) => wants(name))) {
    const server = { port: PORT, service: SERVICE, ...(await start(stage)) };
    await until(name, () => checkAnswer(server, srvQuery(server.service), 'NOERROR'), 60_000);
    servers.set(name, server);
  }

  for (const { work, names, ratio, rcode, queries } of CONTESTS) {
    const entrants = {};
    const loads = new Map();
    for (const [name, server] of [...servers].filter(([name]) => names.includes(name))) {
      if (!loads.has(server.service)) {
        const packets = queries(server.service);
        const file = writeQueries(stage, `${work} of ${server.service}`, packets);
        loads.set(server.service, { file, samples: packets.slice(0, 20) });
      }
      const { file, samples } = loads.get(server.service);
      entrants[name] = async (seconds) => {
        const result = await dnsperf(stage, server, { file, seconds, rcode });
        for (const query of samples) await checkAnswer(server, query, rcode);
        return result;
      };
    }
    if (loads.size > 0) yield { work, entrants, warmUpSeconds: 3, target: { entrant: 'CoreDNS', ratio } };
  }
}
