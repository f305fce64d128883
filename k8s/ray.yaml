# KubeRay adds the probes, the head's service `ray-head-svc` and the autoscaler's permissions.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ray
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token, secretName: nasmith}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 120}
  headGroupSpec:
    rayStartParams: {num-cpus: "0", object-store-memory: "104857600"}
    template:
      metadata:
        labels: {ray: member}
      spec:
        securityContext: {runAsNonRoot: true, runAsUser: 1000}
        containers:
          - name: ray-head
            image: nasmith-cpu
            resources:
              requests: {cpu: "1", memory: 4Gi}
              limits: {cpu: "2", memory: 4Gi}
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {object-store-memory: "104857600"}
      template:
        metadata:
          labels: {ray: member}
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: ray-worker
              image: nasmith-cuda
              resources:  # a core for each of the GPU's four workers
                requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
                limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              volumeMounts: [{name: cache, mountPath: /srv/nasmith}]
          volumes: [{name: cache, emptyDir: {}}]
