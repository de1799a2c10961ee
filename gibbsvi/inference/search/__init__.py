"""The search for a posterior's mass, from which methods start and against which draws are held."""
