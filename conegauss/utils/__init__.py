"""Array, label, memory and file routines that every other package may import."""
