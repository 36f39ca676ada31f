"""What only AMD's GPUs need."""
