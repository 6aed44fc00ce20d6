"""The matchers. Each finds one kind of subgraph, proves it, and replaces it with one of our ops."""
