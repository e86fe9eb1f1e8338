"""What every layer of the package uses: pytrees, compiled programs, meshes, buckets and checks of arguments."""
