"""A server for callers on other machines, by the KServe v2 protocol over gRPC and HTTP."""
