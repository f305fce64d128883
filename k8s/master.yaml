apiVersion: v1
kind: Service
metadata:
  name: master
spec:
  selector: {app: master}
  ports: [{port: 8470}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: state
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 250Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: master
spec:
  replicas: 1  # a database takes one master
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: master}
  template:
    metadata:
      labels: {app: master}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: master
          image: nasmith-cpu
          command: [nasmith, serve, --master-only, --host, 0.0.0.0]
          env:
            - {name: NASMITH_LOG_FORMAT, value: json}
            - {name: NASMITH_LOG_LEVEL, value: info}
            - name: NASMITH_TOKEN
              valueFrom: {secretKeyRef: {name: nasmith, key: token}}
            - name: PASSWORD
              valueFrom: {secretKeyRef: {name: nasmith, key: postgres_password}}
            - {name: NASMITH_DATABASE_URL, value: "postgresql+psycopg://nasmith:$(PASSWORD)@postgres/nasmith"}
          ports: [{containerPort: 8470}]
          startupProbe:
            httpGet: {path: /healthz, port: 8470}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /healthz, port: 8470}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 8470}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: state, mountPath: /srv/nasmith}]
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: state}
