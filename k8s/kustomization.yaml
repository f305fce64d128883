# See docs/cluster.md. The secrets come from `nasmith secrets > k8s/secrets.env`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: nasmith
resources: [namespace.yaml, postgres.yaml, master.yaml, controller.yaml, ray.yaml, network.yaml]
secretGenerator:
  - name: nasmith
    envs: [secrets.env]
    options: {disableNameSuffixHash: true}  # kustomize would not rename it inside the RayCluster
# Point these at your own registry.
images:
  - {name: nasmith-cpu, newName: nasmith, newTag: cpu}
  - {name: nasmith-cuda, newName: nasmith, newTag: cuda}
