# What each setting means, for docs/config.md and for editors. `files` says where a section's settings are in each file.
intro: |
  Config files are YAML or JSON, [read as manifests are](manifests.md#what-is-read), and [editors](manifests.md#editors) can check them. Relative paths are
  from the file's folder. A size is like `512Mi` or `2G`, and a duration is in `ms`, `s`, `m`, `h` or `d`. "Required" within a group means: if the group is there.

sections:
  - files: { cluster: "", agent: "", node: "", client: "" }
    settings:
      version: The format of the file
      zone: The cluster's [DNS zone](dns.md)

  - title: The cluster file
    text: "`weft cluster init` and `apply` write all other files from it: see [deploying](deploy.md). It also takes the [cluster's settings](#the-clusters-settings), and the [hosts' settings](#hosts-settings) under `hosts`."
    files: { cluster: "" }
    settings:
      name: The cluster's name
      dcs: One DC or three
      dcs[].name: The DC, which is also its hosts' AZ
      dcs[].address: Its appliance's IPv4 address. Without `bridge`, it is its host's
      dcs[].bridge.name: A bridge of the host, on which the appliance has [an address of its own](deploy.md#attachment)
      dcs[].bridge.prefixLength: Of that network
      dcs[].bridge.gateway: Its router
      dcs[].resolvers: For this appliance, in place of `resolvers`
      dcs[].host.name: "The appliance's host. Default: `host-DC`"
      dcs[].host.address: "Default: the DC's"
      dcs[].host.rack: Once the host has joined, `weft host set` changes it
      dcs[].host.capacity: For this host, in place of `hosts.capacity`
      dcs[].host.gpus: For this host, in place of `hosts.gpus`
      dcs[].host.network: For this host, in place of `hosts.network`
      tls.certFile: "[Your own certificate](corporate-network.md#an-own-certificate-for-the-gateway) for the gateway, then its chain"
      tls.keyFile: Its key, not encrypted
      tls.caFile: What clients should trust for it. It goes into `client.yaml`
      resolvers: "Up to three, for the appliances' own lookups. Default: the host's, at each boot"
      timeServers: NTP servers. Without any, an appliance follows its host's clock to within 2 s, so keep that one right
      appliance.vcpu: "See [size](deploy.md#size). Default: 2, or 1 on a host with under 4 CPUs"
      appliance.ram: At least three times `etcd.quota`
      appliance.disk: The data disk is sparse, and can grow but not shrink. The [blob store](operating.md#the-blob-store) may fill 40% of it

  - title: The cluster's settings
    text: In the cluster file, or alike in every agent's.
    files: { cluster: "", agent: "" }
    settings:
      oidc.issuer: The URL of the issuer of [tokens](api.md#tokens)
      oidc.audience: What tokens must be for
      oidc.clientId: The client that the CLI and the console sign in as
      oidc.scopes: What they ask for
      oidc.groupsClaim: The claim that lists a user's groups
      oidc.adminGroups: More groups that count as `weft:admin`
      oidc.keyRefresh: How often the issuer's keys are fetched
      oidc.maxKeyAge: How long the last good keys are used while the issuer is down
      etcd.heartbeat: "A round trip between DCs, or more: see [timing](deploy.md#timing)"
      etcd.election: Ten round trips, or more
      etcd.quota: The [space](operating.md#space) for all records
      hostTimeout: The silence after which a host is `Unknown`
      moveLease: The lease of `move` microVMs. It is stored with each when its spec is written, so a change harms none that runs
      reserveAfter: How long a microVM [waits](placement.md#the-queue) before room is kept for it
      limits.body: The largest body of an API request
      limits.apply: The largest body for `apply` and `plan`
      limits.token: The largest token
      limits.nesting: The deepest JSON
      limits.requestTime: How long a request may take to arrive, an import may be silent, or a watch may lie unread
      limits.watches: Open streams and sessions on one gateway. A project may have a quarter
      limits.archive: The largest imported image
      limits.projectBlobs: All that one project has in the [blob store](operating.md#the-blob-store)
      limits.taskResults: The largest results folder of a [task](tasks.md)
      limits.invocation: The largest body or result of a [stored call](delivery.md), and the largest answer that `exec` wraps. Past it, 413 for a body and 502 for an answer
      limits.waitingCalls: Callers who wait at one gateway for one function or model, or to collect results. Past it, 429 `queue_full`
      limits.queuedRequests: A function's stored calls. Past it, 429 `queue_full`
      limits.projectQueue: The bytes of a project's stored calls and results. Past it, 429 `queue_full`
      serving.wait: The wait for a replica or a slot, which a rollout prolongs. Past it, 503 `no_replica`
      serving.queueTime: How long a [stored call](delivery.md) may wait
      serving.keepResults: How long its result is kept
      serving.attempts: How many times it may be handed to a replica
      trustedCaFile: "[More CAs](corporate-network.md#trusted-cas), for servers outside the cluster"
      proxy.url: An [HTTP proxy](corporate-network.md#a-proxy) for those servers
      proxy.except: Domains, addresses and ranges that are reached without it
      audit.syslog: The URL of a [syslog server](corporate-network.md#syslog) for the audit log
      certificateLifetime: Of [the cluster's own certificates](corporate-network.md#the-clusters-own-certificates)
      logLevel: Of the agents
      ports.dns: DNS. [Ports and firewall](corporate-network.md#ports-and-firewall) says who calls each
      ports.gateway: The API, calls and the console
      ports.node: Hosts' sessions
      ports.peer: Forwarded writes, and health
      ports.natsClient: NATS, for agents
      ports.natsPeer: NATS, between members
      ports.etcdClient: etcd, for agents
      ports.etcdPeer: etcd, between members
      ports.metrics: Prometheus

  - title: Hosts' settings
    text: Under `hosts` in the cluster file, or at the top of a node's.
    files: { cluster: "hosts.", node: "" }
    settings:
      capacity.vcpu: "What can be allocated. Default: every CPU"
      capacity.ram: "Default: all but 5%, or all but 1Gi if that is more"
      capacity.scratch: "For scratch disks and volumes. Default: 80% of the file system of `--dir`, less the image cache or 20%, whichever is smaller, and less what `weights.cache` has above a tenth"
      images.cache: The room for [images](images.md#on-the-host), past which unused ones go
      images.largest: The largest image, unpacked
      weights.cache: "The room for [weights](weights.md#on-the-host). Raise it for large models. Without `weights`, at least a tenth of that file system"
      publishedPorts.from: The first port for guests. Keep other programs out of this range
      publishedPorts.to: The last
      gpus.cards: The PCI addresses of the [cards to hand over](gpu-hosts.md). No other is ever touched
      gpus.types: From PCI id to type, for models that Weft does not know
      gpus.mig: From a card's address to its MIG profiles
      gpus.firmware: For guests whose cards have large BARs
      network.mode: "`auto` is `bridge` where the daemon is root and its address is not loopback: see [network](network.md)"
      network.bridge: Each daemon on a machine needs its own bridge and subnet
      network.subnet: From /16 to /30. It never leaves the host, so all hosts can use the same one
      network.allow: Ranges to open to guests, such as `10.20.0.0/16`
      network.deny: Ranges to close
      network.dnsServers: "For guests' queries. Default: those in the host's `resolv.conf`"
      network.egress: In user mode, whether guests may open connections. It is off unless set
      confinement.required: Whether a daemon that is root refuses to run without all of [QEMU's confinement](security.md#qemus-confinement)
      confinement.firstUid: Give no one else the 4,194,304 user and group ids from here on
      confinement.cgroup: Where guests' [cgroups](security.md#cgroups) are made, such as `/weft`
      confinement.memoryOverhead: What QEMU may use beside its guest's RAM
      accelerator: "`auto` is [KVM where it works](dev-mode.md#kvm-or-tcg)"
      bootTimeout: How long a guest may take to boot
      remoteUpgrades: Whether admins may [send it a release](fleet.md#upgrading-hosts)
      logLevel: Of the node daemon
      ports.service: Logs, sessions and fleet operations
      ports.proxy: Calls to replicas
      ports.nettest: "`weft host nettest`"
      ports.metrics: Prometheus

  - title: An agent's file
    text: For `weft agent --config`, [by hand](operating.md#the-agent). It also takes the [cluster's settings](#the-clusters-settings).
    files: { agent: "" }
    settings:
      dc: Which of `dcs` this is
      dcs: One DC or three
      dcs[].name: The DC
      dcs[].address: Its agent's address
      dcs[].otherAddress: A second address for DNS and the gateway, such as an IPv6 one
      dcs[].host.name: The appliance's host, which then needs no record beforehand
      dcs[].host.rack: Its rack
      dcs[].host.tokenHash: The SHA-256 of the token with which it joins
      listenAddress: "What to bind, behind address translation. Default: its DC's address"
      dataDir: Where etcd, NATS and the logs are kept
      pkiDir: The folder with the [cluster's keys](operating.md#the-agent)
      keyDir: The folder with the [key files](federation.md#keys) of external models and peers
      tlsCertFile: As the cluster file's `tls.certFile`
      tlsKeyFile: As its `tls.keyFile`
      nats.storage: The whole [blob store](operating.md#the-blob-store), with the [stored calls](delivery.md#limits)
      drainTime: How long it [serves on after SIGTERM](recovery.md#restarting-without-a-failed-call). An appliance has `8s`

  - title: A node's file
    text: For `weft node run --config`, [by hand](operating.md#a-host). It also takes the [hosts' settings](#hosts-settings), and [finds the gateways](#finding-the-gateways) as a client does.
    files: { node: "" }
    settings:
      name: The host's record
      address: Its IPv4 address. Guests' ports are published there
      caFile: The cluster's CA
      joinTokenFile: What `weft host token` printed. It is needed until the host has joined
      trustedCaFile: As in the cluster's settings, for images and weights
      proxy: Likewise

  - title: A client's file
    text: "[The CLI](command-line.md) reads it."
    files: { client: "" }
    settings:
      caFile: What to trust for the gateways' certificates
      tokenFile: A token or an [API key](api-keys.md), for when you are not signed in
      project: In place of `default`

  - title: Finding the gateways
    text: In a client's file or a node's.
    files: { client: "", node: "" }
    settings:
      dnsServers: "Where to look up the zone's SRV records, as `ADDRESS` or `ADDRESS:PORT`. Default: the system's resolver"
      servers: The gateways' URLs, in place of SRV
