"""A read-only web page. It is a client like any other, so it shows only what its user may see."""
