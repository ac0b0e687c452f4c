"""The full-screen UI of `opscope inspect`."""
