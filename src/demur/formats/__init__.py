"""What demur stores: model files, checkpoints and exports."""
