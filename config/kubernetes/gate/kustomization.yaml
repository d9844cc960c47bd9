# A Service for a gate at 0.0.0.0:11435. It selects every pod of the DaemonSet, and a gate on a node without the
# server would answer 502. So the DaemonSet runs only on the nodes that are labelled as having the server.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - service.yaml
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: vrammon}
      spec:
        template:
          spec:
            nodeSelector:
              vrammon-gate: "true"
