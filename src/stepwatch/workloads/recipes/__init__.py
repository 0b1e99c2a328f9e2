"""Complete training recipes. They use only Stepwatch's public names, so a copy of this folder runs as it is."""
