# hitmill on Kubernetes. It needs KEDA, NVIDIA's device plugin, and a Secret named hitmill
# with the keys redis-password and api-token; see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: hitmill

resources:
  - redis.yaml
  - shared-volume.yaml
  - api.yaml
  - worker.yaml
  - scaling.yaml

# Push the Dockerfile's two targets to your registry, and name them here. A bare name would be looked up
# in a public registry, where it may belong to someone else.
images:
  - {name: hitmill-cpu, newName: registry.invalid/hitmill, newTag: cpu}
  - {name: hitmill-cuda, newName: registry.invalid/hitmill, newTag: cuda}

configMapGenerator:
  - name: hitmill
    literals:
      - HITMILL_REDIS_URL=redis://redis:6379/0
      - HITMILL_REDIS_PASSWORD_FILE=/secrets/redis-password
      - HITMILL_BLOB_URL=/shared/blobs
      - HITMILL_TUNING_DIR=/shared/tuning
      - CUPY_CACHE_DIR=/shared/cupy

labels:
  - pairs: {app.kubernetes.io/name: hitmill}
    includeTemplates: true

patches:
  - path: confinement.yaml
    target: {kind: Deployment|StatefulSet}
