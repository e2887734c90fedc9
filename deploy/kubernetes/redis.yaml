apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: redis
spec:
  serviceName: redis
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: redis}
  template:
    metadata:
      labels: {app.kubernetes.io/component: redis}
    spec:
      terminationGracePeriodSeconds: 60
      containers:
        - name: redis
          image: redis:8
          command: [redis-server]
          # A job is on disk before its 202 is sent, and a full Redis refuses new jobs instead of dropping old ones.
          args: [
            --port, "6379", --requirepass, $(REDISCLI_AUTH),
            --dir, /data, --save, "", --appendonly, "yes", --appendfsync, always,
            --maxmemory, 4gb, --maxmemory-policy, noeviction,
          ]
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: hitmill, key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec:
              command: [sh, -c, redis-cli -p 6379 ping | grep PONG]
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            # Rewriting the append-only file takes memory beyond maxmemory.
            requests: {cpu: "1", memory: 6Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  selector: {app.kubernetes.io/component: redis}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: redis
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: redis}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: hitmill}
