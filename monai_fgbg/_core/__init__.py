"""What belongs to no stage: checks, naming, threads, and every private interface of torch or MONAI."""
