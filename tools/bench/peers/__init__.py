"""Configuring and running the toolkits that nmt is compared with."""
