# gate/, holders/, monitoring/ and nvidia/ are optional components. docs/reference/kubernetes.md shows how to add them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: vrammon
resources:
  - namespace.yaml
  - daemonset.yaml
configMapGenerator:
  - name: vrammon
    files: [vrammon.yaml]
    # Under one name, a change reaches the running pods and restarts none.
    options: {disableNameSuffixHash: true}
