# The values are a curation file: helm install NAME charts/curate -f curate.yaml. See docs/kubernetes.md.
