"""Reports, plots, and bridges to other libraries. Only this layer imports optional packages."""
