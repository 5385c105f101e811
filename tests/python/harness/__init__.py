"""What the tests share: the device under test, inputs, the reference and the comparison."""
