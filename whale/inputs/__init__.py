"""Read what users give Whale and check it. Nothing here imports TensorFlow."""
