name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
  schedule:
    - cron: "17 5 * * 1" # a dependency's release can break newest-versions with no commit here

permissions:
  contents: read

env:
  # Set this repository variable to PyTorch's index of CPU wheels: torch's CUDA build is several GB.
  PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
  TORCH_CPU_INDEX: ${{ vars.TORCH_CPU_INDEX }}
  PIP_NO_CACHE_DIR: "1"

jobs:
  lint-and-test:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
      - uses: azure/setup-helm@9bc31f4ebc9c6b171d7bfbaa5d006ae7abdb4310 # v5.0.1
        with:
          version: v4.2.0
      - run: make lint
      - run: make test

  # What the README's `pip install .` gets: the newest versions that pyproject.toml allows.
  newest-versions:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
      - uses: azure/setup-helm@9bc31f4ebc9c6b171d7bfbaa5d006ae7abdb4310 # v5.0.1
        with:
          version: v4.2.0
      - run: .github/make-room
      - name: Run the README's first two commands, with an empty model cache
        run: |
          python -m venv .venv
          source .venv/bin/activate
          pip install .
          pip freeze
          HF_HOME=$RUNNER_TEMP/model-cache lessjob run jobs/demo.yaml
      - run: make test CONSTRAINTS=/dev/null

  changes:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      code: ${{ steps.compare.outputs.code }}
      images: ${{ steps.compare.outputs.images }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          fetch-depth: 0
      - id: compare
        name: See what has changed. With nothing to compare with, as for a release, everything has.
        env:
          BASE: ${{ github.event.pull_request.base.sha || github.event.before }}
        run: |
          changed() { git diff --quiet "$BASE" HEAD -- pyproject.toml constraints.txt images "$@" && echo false || echo true; }
          {
            echo "code=$(changed lessjob tests docs/models.md)"
            echo "images=$(changed)"
          } >>"$GITHUB_OUTPUT"

  sweep:
    needs: changes
    if: needs.changes.outputs.code == 'true'
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
      - uses: azure/setup-helm@9bc31f4ebc9c6b171d7bfbaa5d006ae7abdb4310 # v5.0.1
        with:
          version: v4.2.0
      - run: make test-sweep

  # The build fails unless the CUDA dependencies resolve and import.
  cuda-image:
    needs: changes
    if: needs.changes.outputs.images == 'true'
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - run: .github/make-room
      - run: make image-gradients REGISTRY=localhost VARIANT=cuda

  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    env:
      # Of a MinIO that lives only as long as this job.
      AWS_ACCESS_KEY_ID: kind-user
      AWS_SECRET_ACCESS_KEY: kind-password
      AWS_DEFAULT_REGION: us-east-1
      AWS_EC2_METADATA_DISABLED: "true"
      S3_BUCKET: lessjob
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
      - uses: azure/setup-helm@9bc31f4ebc9c6b171d7bfbaa5d006ae7abdb4310 # v5.0.1
        with:
          version: v4.2.0
      - run: .github/make-room
      - uses: helm/kind-action@ef37e7f390d99f746eb8b610417061a60e82a6cc # v1.14.0
        with:
          cluster_name: kind
      - run: make install
      - name: Build the images and load them
        run: |
          make images REGISTRY=localhost TAG=test VARIANT=cpu
          docker builder prune --all --force
          # Streamed, since `kind load` would first write them all to a file. After that the node's copy is enough.
          mapfile -t images < <(docker images --format '{{.Repository}}:{{.Tag}}' 'localhost/lessjob-*')
          docker save "${images[@]}" | docker exec --interactive kind-control-plane \
            ctr --namespace k8s.io images import --all-platforms --digests --snapshotter overlayfs -
          docker image rm "${images[@]}"
      - name: Start MinIO where both the runner and the pods reach it
        run: |
          "$CONDA/bin/conda" create --yes --quiet --prefix "$RUNNER_TEMP/minio" \
            --override-channels --channel conda-forge minio-server=2025.01.20.14.49.07
          address=$(docker inspect --format '{{.NetworkSettings.Networks.kind.Gateway}}' kind-control-plane):9000
          MINIO_ROOT_USER=$AWS_ACCESS_KEY_ID MINIO_ROOT_PASSWORD=$AWS_SECRET_ACCESS_KEY \
            "$RUNNER_TEMP/minio/bin/minio" server --address "$address" "$RUNNER_TEMP/s3" >"$RUNNER_TEMP/minio.log" 2>&1 &
          curl --fail --retry 30 --retry-delay 1 --retry-all-errors "http://$address/minio/health/ready"
          .venv/bin/python -c "import boto3; boto3.client('s3', endpoint_url='http://$address').create_bucket(Bucket='$S3_BUCKET')"
          echo "AWS_ENDPOINT_URL=http://$address" >>"$GITHUB_ENV"
      - run: make test-cluster
