# It has no probes: it serves nothing, and exits by itself if it loses Ray.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: controller
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: controller}
  template:
    metadata:
      labels: {app: controller, ray: member}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true  # so that something reaps Ray's orphans
      securityContext: {runAsNonRoot: true, runAsUser: 1000}
      containers:
        - name: controller
          image: nasmith-cpu
          command: [nasmith, controller, --ray, "ray-head-svc:6379"]
          env:
            - {name: NASMITH_LOG_FORMAT, value: json}
            - {name: NASMITH_LOG_LEVEL, value: info}
            - {name: NASMITH_URL, value: "http://master:8470"}
            - name: NASMITH_TOKEN
              valueFrom: {secretKeyRef: {name: nasmith, key: worker_token}}
            - name: RAY_AUTH_TOKEN
              valueFrom: {secretKeyRef: {name: nasmith, key: auth_token}}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 256Mi}
