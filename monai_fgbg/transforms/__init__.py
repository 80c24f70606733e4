"""The public array and dictionary transforms, one module per family.

They only pass their arguments along the path from index to plan to patches. An *indexer* scans a label, and a *cropper*
draws and cuts patches; `indexer`, `cropper` and `center_cropper` have their bases. Begin at `weighted_crop`, which is
the shortest cropper.
"""
