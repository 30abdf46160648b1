"""The command line of `tokenmill serve`, which also takes the flags of `vllm serve` and `llama-server`."""
