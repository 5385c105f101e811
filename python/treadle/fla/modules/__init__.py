"""The functions that FLA keeps among its modules."""
