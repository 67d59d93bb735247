# yaml-language-server: $schema=../docs/schemas/manifest.json
# nginx from a registry, with a page that changes while it runs:
#
#   weft apply -f examples/nginx.yaml
#   weft microvm config set site index.html='Hello again'
kind: MicroVM
name: site
spec:
  image: nginx:1.27
  flavor: small
  ports: [80]
  restart: always
  command: [nginx, -c, /run/weft/config/nginx.conf, -g, "daemon off;"]
  config:
    index.html: Hello
    nginx.conf: |
      events {}
      http {
        access_log /dev/stdout;
        server { listen 80; root /run/weft/config; location /nginx.conf { deny all; } }
      }
