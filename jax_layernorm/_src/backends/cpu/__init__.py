"""The CPU back end: kernels that are traced into LLVM IR, and run on XLA's threads."""
