"""The CPU back end: code generation, the kernels, and a runtime with a thread pool and replay."""
