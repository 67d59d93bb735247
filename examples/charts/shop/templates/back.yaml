apiVersion: apps/v1
kind: StatefulSet
metadata: { name: back }
spec:
  serviceName: back
  selector: { matchLabels: { app: back } }
  template:
    metadata: { labels: { app: back } }
    spec:
      terminationGracePeriodSeconds: 1
      initContainers:
        - name: count
          image: busybox
          command: [sh, -c, "echo {{ int .Values.stock }} > /data/stock"]
          volumeMounts: [{ name: data, mountPath: /data }]
      containers:
        - name: back
          image: busybox
          command: [httpd, -f, -v, -p, "9000", -h, /data]
          ports: [{ name: http, containerPort: 9000 }]
          readinessProbe: { httpGet: { path: /stock, port: http } }
          resources: { requests: { cpu: 100m, memory: 64Mi } }
          volumeMounts: [{ name: data, mountPath: /data, readOnly: true }]
      volumes: [{ name: data, emptyDir: {} }]
---
apiVersion: v1
kind: Service
metadata: { name: back }
spec:
  selector: { app: back }
  ports: [{ port: 80, targetPort: http }]
