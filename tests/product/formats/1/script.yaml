# tokenmill serve HuggingFaceTB/SmolLM2-360M-Instruct --simulate --simulate-script examples/script.yaml
version: 1
replies:
  - match: weather
    text: It is sunny.
  - match: slow
    text: This reply pauses after its third token.
    stall_after: 3
    stall_seconds: 15
  - match: crash
    crash_after: 5
