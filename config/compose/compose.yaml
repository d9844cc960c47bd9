# Ollama, a speech service and Open WebUI on one NVIDIA GPU. vrammon runs on the host, with the vrammon.yaml beside this file.
name: gpu

x-gpu: &gpu
  resources:
    reservations:
      devices:
        - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  ollama:
    image: ollama/ollama
    # Only vrammon uses this port. Its gate has the usual one, 11434.
    ports: ["127.0.0.1:11435:11434"]
    volumes: ["ollama:/root/.ollama"]
    deploy: *gpu
    restart: unless-stopped

  kokoro:
    # Set KOKORO_IMAGE to the GPU image that the README of remsky/Kokoro-FastAPI names.
    image: ${KOKORO_IMAGE:-kokoro-fastapi-gpu}
    # vrammon stops and starts it by this name.
    container_name: kokoro
    # Only vrammon uses this port. Its gate has the usual one, 8880.
    ports: ["127.0.0.1:18880:8880"]
    deploy: *gpu
    # With `always`, Docker would start it again at boot although vrammon had stopped it.
    restart: unless-stopped

  open-webui:
    image: openwebui/open-webui
    ports: ["127.0.0.1:3000:8080"]
    # It calls the gates on the host. At http://ollama:11434 it would go around them.
    extra_hosts: ["host.docker.internal:host-gateway"]
    environment:
      OLLAMA_BASE_URL: http://host.docker.internal:11434
      AUDIO_TTS_ENGINE: openai
      AUDIO_TTS_OPENAI_API_BASE_URL: http://host.docker.internal:8880/v1
      AUDIO_TTS_OPENAI_API_KEY: none
      AUDIO_TTS_MODEL: kokoro
      AUDIO_TTS_VOICE: af_heart
    volumes: ["open-webui:/app/backend/data"]
    restart: unless-stopped

volumes:
  ollama:
  open-webui:
