apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: vrammon
  namespace: vrammon
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: vrammon
  # The alerts and the dashboard look for job="vrammon", and name a machine by `instance`.
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
