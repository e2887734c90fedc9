apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef: {name: worker}
  minReplicaCount: 1
  maxReplicaCount: 8
  # KEDA takes the maximum: a worker for every 2 messages in Celery's large queue, for every 50 in its small
  # queue, or for each running job. It runs in its own namespace, so the URLs name this one.
  triggers:
    - type: metrics-api
      metadata:
        url: http://api.hitmill.svc:8000/v1/totals
        valueLocation: queue_lengths.large
        targetValue: "2"
        authMode: bearer
      authenticationRef: {name: api-token}
    - type: metrics-api
      metadata:
        url: http://api.hitmill.svc:8000/v1/totals
        valueLocation: queue_lengths.small
        targetValue: "50"
        authMode: bearer
      authenticationRef: {name: api-token}
    - type: metrics-api
      metadata:
        url: http://api.hitmill.svc:8000/v1/totals
        valueLocation: stored.running
        targetValue: "1"
        authMode: bearer
      authenticationRef: {name: api-token}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: api-token
spec:
  secretTargetRef:
    - {parameter: token, name: hitmill, key: api-token}
