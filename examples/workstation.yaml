# yaml-language-server: $schema=../docs/schemas/manifest.json
# A workstation: sshd, a key from a secret, and a home that outlives it. It takes any Debian image with openssh-server:
#
#   mmdebstrap --variant=essential --include=openssh-server bookworm root.tar
#   skopeo copy tarball:root.tar oci:debian      # or: docker save
#   weft image import workstation debian
#   weft secret set ssh --from-file authorized_keys=$HOME/.ssh/id_ed25519.pub
#   weft apply -f examples/workstation.yaml
#   weft microvm port-forward desk 2222:22      # or use the endpoint in "weft microvm ls"
#   ssh -p 2222 dev@127.0.0.1
kind: Volume
name: home
spec: { size: 10Gi }
---
kind: MicroVM
name: desk
spec:
  image: workstation
  flavor: small
  ports: [22]
  restart: always
  volumes: [{ name: home, path: /home }]
  secrets: [{ name: ssh, key: authorized_keys, file: /run/secrets/authorized_keys }]
  user: root
  entrypoint: [sh, -ec]
  command:
    - |
      id dev >/dev/null 2>&1 || useradd --uid 1000 --create-home --shell /bin/bash --password '*' dev
      install -D -m 644 /run/secrets/authorized_keys /run/sshd-keys/dev
      # On the volume, so that ssh knows the machine again after it is replaced.
      [ -f /home/.host-key ] || ssh-keygen -q -t ed25519 -N '' -f /home/.host-key
      mkdir -p /run/sshd
      exec /usr/sbin/sshd -D -e -h /home/.host-key -o AuthorizedKeysFile=/run/sshd-keys/%u -o PasswordAuthentication=no
