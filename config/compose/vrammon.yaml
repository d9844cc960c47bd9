# The host's configuration for the compose.yaml beside this file. Containers reach the host at 172.17.0.1, Docker's bridge.
eviction:
  # The gates make room for each load, so otherwise a model is evicted only when the GPU is about to run out.
  when: running_out
servers:
  - kind: ollama
    url: http://127.0.0.1:11435
    gate: ["127.0.0.1:11434", "172.17.0.1:11434"]
  - kind: service
    name: tts
    container: kokoro
    url: http://127.0.0.1:18880
    gate: ["127.0.0.1:8880", "172.17.0.1:8880"]
    health: /health
    passive: [/v1/models, /v1/audio/models, /v1/audio/voices]
