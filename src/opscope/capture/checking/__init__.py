"""The facts that only `opscope check` records. They decide nothing: `analysis/checks/` does."""
