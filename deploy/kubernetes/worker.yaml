# One GPU for each pod. scaling.yaml sets the number of replicas.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  # An old pod stops first, since there may be no spare GPU for a new one.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: worker}
    spec:
      # A worker finishes its job before it stops. If that takes longer, the job runs again elsewhere.
      terminationGracePeriodSeconds: 300
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: hitmill-cuda
          args: [worker, --threads, "4"]
          envFrom:
            - configMapRef: {name: hitmill}
          # The first start compiles the kernels.
          startupProbe:
            exec:
              command: [hitmill, worker, --check]
            timeoutSeconds: 20
            failureThreshold: 60
          # The check also fails while Redis is unavailable, which a worker survives, so five minutes are allowed.
          livenessProbe:
            exec:
              command: [hitmill, worker, --check]
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 10
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: shared, mountPath: /shared}
            - {name: cache, mountPath: /cache}
      volumes:
        - name: secrets
          secret:
            secretName: hitmill
            items: [{key: redis-password, path: redis-password}]
        - name: shared
          persistentVolumeClaim: {claimName: shared}
        # Compiled CPU kernels are specific to a processor model, so each pod has its own.
        - name: cache
          emptyDir: {}
