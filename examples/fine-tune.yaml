# yaml-language-server: $schema=../docs/schemas/manifest.json
# A task writes weights to a volume, and a model serves them from there. "trainer" is your own image.
#
#   weft apply -f examples/fine-tune.yaml
#   weft task logs tune -f
#   weft model chat tuned 'Who are you?'      # once the task has completed
kind: Volume
name: tuned
spec: { size: 100Gi }
---
kind: Task
name: tune
spec:
  image: trainer
  flavor: ai-h200
  command: [python, train.py, --output-dir, /out/final]
  volumes: [{ name: tuned, path: /out }]
---
kind: Model
name: tuned
spec:
  weights: [{ volume: tuned, path: final }]
  profiles:
    - { engine: vllm, image: "vllm/vllm-openai:v0.11.0", flavor: ai-h200 }
