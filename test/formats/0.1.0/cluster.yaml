# A cluster file with most of what a corporate network needs. Only name, oidc.issuer and dcs are required.
name: prod
zone: weft.internal
oidc:
  issuer: https://dex.example.com
  adminGroups: [platform-team]
dcs:
  - { name: a, address: 192.0.2.1, host: { name: gpu-a1, rack: r1 } }
  - { name: b, address: 198.51.100.1, host: { name: gpu-b1, rack: r1 } }
  - name: c
    address: 203.0.113.10 # the appliance's own, on the host's bridge
    bridge: { name: br0, prefixLength: 24, gateway: 203.0.113.254 }
    host: { name: gpu-c1, rack: r1, address: 203.0.113.1 }

# tls: { certFile: weft.pem, keyFile: weft-key.pem, caFile: company-root.pem }
# trustedCaFile: company-root.pem
resolvers: [192.0.2.53, 198.51.100.53]
proxy: { url: "http://proxy.example.com:3128", except: [example.com] }
timeServers: [ntp.example.com]
audit: { syslog: "tls://logs.example.com:6514" }

appliance: { vcpu: 2, ram: 1Gi, disk: 64Gi }
etcd: { heartbeat: 100ms, election: 1s }
hosts:
  network: { subnet: 10.213.0.0/20 }
  publishedPorts: { from: 20000, to: 29999 }
