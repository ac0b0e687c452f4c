"""The format: its schema, writer and reader. The only bridge between capture and analysis."""
