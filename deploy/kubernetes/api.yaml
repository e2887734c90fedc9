apiVersion: apps/v1
kind: Deployment
metadata:
  name: api
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: api}
  template:
    metadata:
      labels: {app.kubernetes.io/component: api}
    spec:
      containers:
        - name: api
          image: hitmill-cpu
          args: [api, --api-processes, "1"] # The default follows the cores of the node, not the request.
          envFrom:
            - configMapRef: {name: hitmill}
          env:
            - name: HITMILL_API_TOKEN
              valueFrom:
                secretKeyRef: {name: hitmill, key: api-token}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: shared, mountPath: /shared}
      volumes:
        - name: secrets
          secret:
            secretName: hitmill
            items: [{key: redis-password, path: redis-password}]
        - name: shared
          persistentVolumeClaim: {claimName: shared}
---
apiVersion: v1
kind: Service
metadata:
  name: api
spec:
  selector: {app.kubernetes.io/component: api}
  ports:
    - {name: http, port: 8000, targetPort: http}
