apiVersion: v1
kind: Namespace
metadata:
  name: vrammon
  labels:
    # No other level allows a hostPath. In all else the pod meets `restricted`.
    pod-security.kubernetes.io/enforce: privileged
