"""framelane beside its peers. docs/performance.md says how to run each benchmark."""
