# For the API, the workers and Redis. It meets the "restricted" Pod Security Standard.
- op: add
  path: /spec/template/spec/securityContext
  value:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
- op: add
  path: /spec/template/spec/containers/0/securityContext
  value:
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
- op: add
  path: /spec/template/spec/automountServiceAccountToken
  value: false
# A Service named hitmill would otherwise set HITMILL_PORT to a URL in every pod.
- op: add
  path: /spec/template/spec/enableServiceLinks
  value: false
