"""Search spaces of networks with a backbone, a neck and heads, and their model specifications."""
