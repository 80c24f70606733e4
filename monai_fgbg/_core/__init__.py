"""What belongs to no stage: checks, names for messages, warnings, threads, buffers and the loading of kernels.

Each file stands alone. `interop` has every use of a private interface of torch or MONAI, so begin there when a new
version of either breaks something. `sample_object` and `codec` give indices and Volumes their stored form.
"""
