# yaml-language-server: $schema=../docs/schemas/manifest.json
# A model on vLLM that takes an H200 if one is free, and else two L40S. A smaller model answers when it cannot.
# It needs the flavors ai-h200, ai-2xl40s and ai-l40s: see "weft flavor set". It has not been run on a GPU.
#
#   weft apply -f examples/vllm.yaml
#   weft model chat large 'Why is the sky blue?'
kind: Model
name: qwen-small
spec:
  weights: [{ huggingFace: Qwen/Qwen3-8B }]
  profiles:
    - { engine: vllm, image: "vllm/vllm-openai:v0.11.0", flavor: ai-l40s }
  scale: { min: 1 }
---
kind: Model
name: qwen
spec:
  aliases: [large]
  # For a gated repository, add "token: { name: hf, key: token }", after: weft secret set hf --from-env token=HF_TOKEN
  weights: [{ huggingFace: Qwen/Qwen3-32B }]
  profiles:
    - engine: vllm
      image: vllm/vllm-openai:v0.11.0
      flavor: ai-h200
      args: [--enable-auto-tool-choice, --tool-call-parser, hermes]
    - engine: vllm
      image: vllm/vllm-openai:v0.11.0
      flavor: ai-2xl40s
      args:
        [--enable-auto-tool-choice, --tool-call-parser, hermes, --tensor-parallel-size, "2", --max-model-len, "16384"]
      priority: 1 # its replicas get calls only when the others are full
  scale: { max: 4, concurrency: 32, idle: 30m }
  fallbacks: [qwen-small]
  callerTokenRateLimit: 200000-M
