# The job model's defaults and its rules for secrets, as templates need them. Written by `make generate`.
defaults:
  warmup:
    epochs: 4
  features:
    shards: 4
  evaluate:
    arms:
    - rule: balanced
      bottom: false
      quotas: {}
      without: false
    seeds: 3
  methods:
  - whitened
  - infadam
  - activations
  - bm25
  - combined
  shards: 1
  kubernetes:
    parallelism: 4
    retries: 3
    ttlSeconds: 86400
    variant: cuda
    pullPolicy: IfNotPresent
    gpuResource: nvidia.com/gpu
secretRules:
  advice: A job file is stored in plain text, so put the secret in an environment variable. For pods, run `kubectl create secret generic NAME --from-env-file=FILE`, with a line VARIABLE=value in FILE, and list NAME in kubernetes.secrets
  values:
    a URL with credentials: ://([^\s/:"]*:[^\s/"]*|[^\s/:",\[]*:\d*[^\d\s/",][^\s"]{0,200}|[^\s/:"]{20,})@|s3://([^\s/:"]*:[^\s"]{0,200})@|://[^\s"]{0,1000}?[?&](?i:[\w-]*(?:token|secret|password|signature|api[_-]?key)|key|sig)=([^\s&"]+)
    an API key or a private key: \b(sk-(?:proj|svcacct|admin|ant|or)-[\w-]{40,}|(?:sk-|xai-|hf_|gsk_|gh[pousr]_)[A-Za-z0-9]{30,}|AIza[\w-]{35})|\bBearer ([\w.~+/=-]{20,})|(-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*)
  variableName: (?i)(SECRET|TOKEN|PASSWORD|PASSWD|PASSPHRASE|APIKEY|AUTHORIZATION|_HEADERS|_PWD|CONNECTION_STRING|(^|_)(KEY|PASS|PAT|AUTH))(_?\d+)?$|BEARER_TOKEN
  harmlessValue: ^(?i:|0|1|true|false|yes|no|on|off|/[\w./-]+\.[a-z]{2,5})$
  urlKey: (?i)PROXY|ENDPOINT|URL|REGISTRY|IMAGE
  schemelessCredentials: ^([^\s/:]+:[^\s/]\S*)@[\w.-]+(?::\d{1,5})?(?:/|$)
  keyEnv:
    problem: must be the name of an environment variable, such as MY_SERVER_KEY, and not the key itself
    identifier: ^[A-Za-z_][A-Za-z0-9_]*$
    conventionalName: ^[A-Z0-9_]+$|(?i:key|token|secret)$
    randomText: '[A-Za-z0-9]{32}|\d[A-Za-z0-9]{15}|[A-Za-z0-9]{15}\d'
