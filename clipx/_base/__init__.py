"""Types, dtypes, argument checks, leaf names and meshes. Nothing here knows about clipping."""
