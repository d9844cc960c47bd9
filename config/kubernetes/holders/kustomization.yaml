# Lets vrammon read other users' /proc/PID/fdinfo, and so name who holds an AMD or Intel GPU's memory.
# With the node's /proc, SYS_PTRACE is close to root on the node.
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
            # Kubernetes gives a capability to no other user.
            securityContext: {runAsNonRoot: false, runAsUser: 0}
            containers:
              - name: vrammon
                securityContext:
                  capabilities: {add: [SYS_PTRACE]}
                  # The default profile hides the processes that are not under it.
                  appArmorProfile: {type: Unconfined}
