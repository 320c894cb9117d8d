"""The compiler's data: expressions, the index IR, the tile IR and the launch plan."""
