"""One-shot search for several tasks in a network that contains every architecture, after FBNetV5."""
