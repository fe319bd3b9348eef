"""Everything that works with checking off: annotations, meshes and collectives."""
