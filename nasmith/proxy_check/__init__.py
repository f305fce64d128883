"""`nasmith proxy check`: how well short training ranks architectures."""
