"""What cuDNN Frontend keeps under `cudnn.experimental`."""
