apiVersion: batch/v1
kind: Job
metadata: { name: {{ .Release.Name }} }
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: count
          image: busybox
          command: [sh, -c, "seq {{ int .Values.upTo }} | tee $NVCT_RESULTS_DIR/numbers"]
          resources: { requests: { memory: 32Mi } }
