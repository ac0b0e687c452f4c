"""TensorFlow 1: `Session.run` and its graphs. They keep working, and get no new features."""
