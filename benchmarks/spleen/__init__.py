"""MONAI's spleen fast-training recipe, run with its transforms and with ours."""
