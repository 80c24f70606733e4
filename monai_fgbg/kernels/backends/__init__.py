"""One folder for each implementation of `kernels.backend.Backend`. Only `kernels.backend` chooses among them."""
