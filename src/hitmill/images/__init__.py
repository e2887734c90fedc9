"""Images of clusters: ``accumulator`` fills them with a kernel, and ``files`` stores and loads them."""
