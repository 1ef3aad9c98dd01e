"""TFDS builders over the samplers, and reading what they wrote. None of it needs TensorFlow."""
