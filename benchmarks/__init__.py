"""otx-opt beside its peers. docs/benchmarks.md has the commands, the method and the results."""
