apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: vrammon
  labels:
    app.kubernetes.io/name: vrammon
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: vrammon
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vrammon
    spec:
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - {key: amd.com/gpu, operator: Exists}
        - {key: nvidia.com/gpu, operator: Exists}
      # It is needed most when memory has run out, and this keeps it from the OOM killer and from eviction.
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      enableServiceLinks: false
      # A stop waits for running answers for stop_timeout, which is 2 minutes. Keep this 20 s above it.
      terminationGracePeriodSeconds: 140
      securityContext:
        runAsNonRoot: true
        runAsUser: 10486
        runAsGroup: 10486
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vrammon
          image: vrammon:local
          args: [run, --root=/host, "--listen=0.0.0.0:10486", --watch-config]
          ports:
            - {name: metrics, containerPort: 10486}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            # Without persistence mode, the first answer of nvidia-smi can take most of a minute.
            initialDelaySeconds: 60
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            # With room for nvidia-smi, a notification and a `kubectl exec`.
            limits: {cpu: "1", memory: 256Mi}
          securityContext:
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # Without recursiveReadOnly, a mount below these, such as /sys/fs/cgroup, would stay writable.
            - {name: sys, mountPath: /host/sys, readOnly: true, recursiveReadOnly: IfPossible}
            - {name: proc, mountPath: /host/proc, readOnly: true, recursiveReadOnly: IfPossible}
            # The whole folder: a file that is mounted with subPath never changes.
            - {name: config, mountPath: /etc/vrammon, readOnly: true}
            - {name: state, mountPath: /var/lib/vrammon}
            - {name: socket, mountPath: /run/vrammon}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: sys, hostPath: {path: /sys, type: Directory}}
        - {name: proc, hostPath: {path: /proc, type: Directory}}
        - {name: config, configMap: {name: vrammon}}
        - {name: state, emptyDir: {}}
        - {name: socket, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
