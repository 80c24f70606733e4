"""Arrays whose voxels have not been made yet, and making them.

Begin at `lazy_array`. A `LazyArray` is one key of a sample between folded steps: a view, a header and records. A *view*
(see `views`) says what one pass over the voxels makes of a source, and a *pass* is work that no view can express, such
as a filter. Steps change a view by the `actions`, and `renderer` makes its voxels. A step is *deferred* if it is only
noted on a Volume, for the crop to carry out. Fixed steps pass on a `LazyArray` of a `whole` volume, whose voxels stay
as they were stored for as long as they can; see `volumes`.
"""
