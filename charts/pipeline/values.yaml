# The values are a job file: helm install NAME charts/pipeline -f job.yaml. See docs/kubernetes.md.
lessjob:
  # What the controller runs: run, evaluate, or curate, which takes a curation file.
  command: run
  # With `run`, the last stage.
  until: score
