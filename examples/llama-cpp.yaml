# yaml-language-server: $schema=../docs/schemas/manifest.json
# A small model on llama.cpp, with no GPU. It starts at the first call, and stops five minutes after the last.
#
#   weft apply -f examples/llama-cpp.yaml
#   weft model chat smol 'Why is the sky blue?'
kind: Model
name: smol
spec:
  weights:
    - { huggingFace: HuggingFaceTB/SmolLM2-360M-Instruct-GGUF, files: ["*q8_0.gguf"] }
  profiles:
    - engine: llama.cpp
      image: ghcr.io/ggml-org/llama.cpp:server
      flavor: small
      args: [--ctx-size, "4096", --parallel, "2"]
  scale: { concurrency: 2, idle: 5m }
