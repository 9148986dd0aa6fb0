"""Three sites and a lighthouse, as real processes in network namespaces, while things go wrong."""
