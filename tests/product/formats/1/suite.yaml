# Run it with: tokenmill eval URL examples/suite.yaml
version: 1
cases:
  - id: capital
    prompt: What is the capital of France? Answer in one word.
    expect: {exact: [Paris, Paris.]}
    wrong: Lyon
  - id: sum
    prompt: What is 17 + 25?
    expect: {number: 42}
  - id: brief
    prompt: Greet me in at most five words.
    expect: {python: "graders.py:is_a_short_greeting"}
    right: Hello there!
    wrong: Hello, and a very warm welcome to you today!
