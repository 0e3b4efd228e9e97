"""The backend, process groups and meshes, and how ranks agree on a failure."""
