apiVersion: v1
kind: Service
metadata:
  name: postgres
spec:
  selector: {app: postgres}
  ports: [{port: 5432}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgres
spec:
  serviceName: postgres
  selector:
    matchLabels: {app: postgres}
  template:
    metadata:
      labels: {app: postgres}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: postgres
          image: postgres:17
          env:
            - {name: PGDATA, value: /var/lib/postgresql/data/nasmith}
            - {name: POSTGRES_USER, value: nasmith}
            - name: POSTGRES_PASSWORD
              valueFrom: {secretKeyRef: {name: nasmith, key: postgres_password}}
          readinessProbe:
            exec: {command: [pg_isready, --host, 127.0.0.1, --username, nasmith]}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: database, mountPath: /var/lib/postgresql/data}]
  volumeClaimTemplates:
    - metadata: {name: database}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 20Gi}}
