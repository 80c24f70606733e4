"""One sampler per file: each turns an index and a random state into a plan, on the host."""
