# NVIDIA's runtime adds nvidia-smi and the cards to the pod. It asks for no nvidia.com/gpu, so it takes none from others.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: vrammon}
      spec:
        template:
          spec:
            runtimeClassName: nvidia
            nodeSelector:
              nvidia.com/gpu.present: "true"
            # So that nvidia-smi lists the node's processes, by the numbers that they have in /host/proc.
            hostPID: true
            containers:
              - name: vrammon
                env:
                  - {name: NVIDIA_VISIBLE_DEVICES, value: all}
                  - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
