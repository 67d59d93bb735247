# yaml-language-server: $schema=../docs/schemas/manifest.json
# Would it fit? This needs no cluster: weft plan -f examples/gpu-fleet.yaml
kind: Project
name: acme
spec:
  quota: { vcpu: 256, ram: 2Ti, gpus: { nvidia-h200: 8 } }
---
kind: Flavor
name: ai-h200
spec:
  vcpu: 32
  ram: 256Gi
  gpu: 1
  gpuType: nvidia-h200
  scratch: 200Gi
---
kind: Host
name: gpu-a1
spec: { az: a, rack: r1 }
status:
  hypervisor: qemu-kvm
  vcpu: 128
  ram: 2Ti
  scratch: 4Ti
  gpus:
    - { type: nvidia-h200, address: "0000:1b:00.0", numaNode: 0 }
    - { type: nvidia-h200, address: "0000:9c:00.0", numaNode: 1 }
---
kind: Host
name: mac-a2
spec: { az: a, rack: r2 }
status: { hypervisor: apple-vz, vcpu: 24, ram: 128Gi, scratch: 1Ti }
---
- { kind: MicroVM, name: train-1, project: acme, spec: { image: busybox, flavor: ai-h200 } }
- { kind: MicroVM, name: train-2, project: acme, spec: { image: busybox, flavor: ai-h200 } }
- { kind: MicroVM, name: train-3, project: acme, spec: { image: busybox, flavor: ai-h200 } }
