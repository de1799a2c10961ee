"""Built-in problems, one file for each family. `catalogue` names them."""
