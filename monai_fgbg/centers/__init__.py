"""From an index and a random state to centers. They stay host integers: on a GPU each tensor step would synchronize."""
