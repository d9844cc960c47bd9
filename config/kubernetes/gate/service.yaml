apiVersion: v1
kind: Service
metadata:
  name: vrammon-gate
  namespace: vrammon
spec:
  selector:
    app.kubernetes.io/name: vrammon
  ports:
    - {name: http, port: 11434, targetPort: 11435}
