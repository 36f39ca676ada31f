"""The commands of `python -m wave_dsl`. Each gives its exit status."""
