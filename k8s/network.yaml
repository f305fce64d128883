# Nothing gets in but what is named here. `kubectl port-forward` is not subject to these.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: closed
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: postgres
spec:
  podSelector:
    matchLabels: {app: postgres}
  ingress:
    - from: [{podSelector: {matchLabels: {app: master}}}]
      ports: [{port: 5432}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: master
spec:
  podSelector:
    matchLabels: {app: master}
  ingress:
    - from:
        - podSelector: {matchLabels: {ray: member}}
        - namespaceSelector: {matchLabels: {nasmith: client}}
      ports: [{port: 8470}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ray
spec:
  podSelector:
    matchLabels: {ray: member}
  ingress:
    - from: [{podSelector: {matchLabels: {ray: member}}}]
