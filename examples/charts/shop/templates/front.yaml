apiVersion: v1
kind: ConfigMap
metadata: { name: front }
data:
  index.cgi: |
    #!/bin/sh
    printf 'Content-Type: text/plain\r\n\r\n'
    echo "$GREETING, we have $(wget -qO- http://back/stock)"
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: front }
spec:
  selector: { matchLabels: { app: front } }
  template:
    metadata: { labels: { app: front } }
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: front
          image: busybox
          command: [httpd, -f, -p, "8080", -h, /www]
          env: [{ name: GREETING, value: {{ quote .Values.greeting }} }]
          resources: { requests: { cpu: 100m, memory: 32Mi } }
          volumeMounts: [{ name: scripts, mountPath: /www/cgi-bin }]
      volumes:
        - name: scripts
          configMap: { name: front, defaultMode: 0755 }
---
apiVersion: v1
kind: Service
metadata: { name: front }
spec:
  selector: { app: front }
  ports: [{ port: 80, targetPort: 8080 }]
