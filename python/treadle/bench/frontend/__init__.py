"""Programs written for cuDNN Frontend, run unedited with Treadle's module and with NVIDIA's."""
