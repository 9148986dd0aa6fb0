"""Without this file, the `examples` package that Opacus installs would hide this folder."""
