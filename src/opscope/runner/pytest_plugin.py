"""`pytest --opscope`: a fault fails the test that made it."""
