"""Pure samplers, their vocabularies and corruptions, and the shortcut audit."""
