"""What every feature needs of `nn.Module`: its layers, and a way to change and restore it."""
