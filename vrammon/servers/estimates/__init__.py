"""What a GGUF model takes on a GPU. Ollama and llama.cpp both run on ggml, so they share this arithmetic."""
