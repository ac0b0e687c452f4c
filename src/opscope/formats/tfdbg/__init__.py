"""The dumps of TensorFlow's debugger: v1 folders and tfdbg2 file sets in, and tfdbg2 out."""
