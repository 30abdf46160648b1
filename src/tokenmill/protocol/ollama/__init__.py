"""Ollama's API, for the server and the gateway alike. Its requests become OpenAI's, and take their path."""
