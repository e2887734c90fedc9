# Large inputs and results, tuning files and compiled GPU kernels, for all pods.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shared
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 500Gi}
---
# Many drivers do not apply fsGroup to a ReadWriteMany volume, so its top directory belongs to root. This Job
# gives that directory to hitmill's user. It is apart from the other pods so that none of them needs root.
apiVersion: batch/v1
kind: Job
metadata:
  name: chown-shared-volume
spec:
  ttlSecondsAfterFinished: 60 # A Job is immutable, so one that stayed would block the next change of image.
  template:
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      securityContext:
        runAsUser: 0
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: chown
          image: hitmill-cpu
          # NFS with root_squash rejects chown, so a directory that everyone can write to is left as it is.
          command: [
            find, /shared, -maxdepth, "0", "!", -user, "10001", "!", -perm, -o=rwx,
            -exec, chown, "10001:10001", "{}", +,
          ]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: shared, mountPath: /shared}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: shared}
