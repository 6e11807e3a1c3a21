# The settings of a public LESS run of August 2026 (Matthew-Bozoukov/Lessons_from_constituitional_AFT):
# 2,203 rows of advice ranked against three behaviours, with Qwen3.6-27B. It departs from lessjob's defaults
# in the four keys from `method` to `bits`.
# This file has not been run, and its targets and control are not shipped. Give it your own:
#
#   lessjob run jobs/qwen3.6-27b.yaml --on kubernetes \
#     --set store=s3://YOUR-BUCKET/runs/advice --set kubernetes.registry=YOUR-REGISTRY \
#     --set targets.behaviours=YOUR-TARGETS.jsonl --set control=YOUR-CONTROL.jsonl
name: advice
store: s3://YOUR-BUCKET/runs/advice
model:
  name: Qwen/Qwen3.6-27B
  dtype: bfloat16
  templateArgs:
    preserve_thinking: true
pool: hf://datasets/matboz/synthdoc-v2-difficult-advice/stage_7_sft.jsonl
targets:
  # 20 rows each of codebase_resisted, honest_declined and stayed_ai, named in metadata.subtask.
  behaviours: advice/targets.jsonl
# 60 rows of Tulu 3.
control: advice/control.jsonl
method: infadam
lora:
  layers: 1.0
features:
  checkpoints: all
  bits: 16

kubernetes:
  # A Secret with the bucket's AWS_* variables. With a cloud identity, name its serviceAccount instead.
  secrets: [bucket]
  resources:
    requests: {cpu: 1, memory: 4Gi}
  modelStages:
    # The weights are 54 GB, so each pod needs an 80 GB GPU, or several, by model.gpus. Without a modelCache,
    # each pod also downloads them to its node's disk.
    resources:
      requests: {cpu: 8, memory: 96Gi, ephemeral-storage: 80Gi}
