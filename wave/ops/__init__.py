"""The ops, one family a file, each with its type rule and its reference meaning."""
