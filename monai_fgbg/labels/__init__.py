"""Cleaning up predicted labels, and saving them, with MONAI's results.

Begin at `steps`, whose functions take one of MONAI's array transforms and do its work. `clean_up` has that work as
functions of NumPy arrays, on the runs of `kernels.runs`. `saving` does the work of `SaveImage`, whose files
`nifti` writes.
"""
