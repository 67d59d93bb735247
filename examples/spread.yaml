# yaml-language-server: $schema=../docs/schemas/manifest.json
# Two web servers that would rather be on different hosts. Try it with: weft apply -f examples/spread.yaml
kind: Rule
name: spread
spec: { host: different, preferred: true }
---
- kind: MicroVM
  name: web-1
  spec: &web
    image: busybox
    flavor: tiny
    rule: spread
    ports: [80]
    env: { GREETING: hello, VERSION: "1.10" }
    command: [sh, -c, "mkdir -p /www; echo $GREETING > /www/index.html; httpd -f -p 80 -h /www"]
- kind: MicroVM
  name: web-2
  spec: *web
