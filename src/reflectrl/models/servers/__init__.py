"""Models behind HTTP: OpenAI-compatible servers and Ollama."""
