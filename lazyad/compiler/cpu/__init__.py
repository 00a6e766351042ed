"""The CPU backend: kernels printed as LLVM IR, and the native code that runs a plan."""
