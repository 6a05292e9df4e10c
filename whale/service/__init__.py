"""The few functions behind the command line and the Python API. Each imports TensorFlow only if it must."""
