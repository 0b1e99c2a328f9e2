"""Attaching to scripts that nobody edited, and to training frameworks. `launch` and `relay` never import torch."""
