"""CPU rasterization of scenery polygons and aircraft meshes."""
