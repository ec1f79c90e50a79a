"""What users choose: types, policies, loss scales and the settings of `initialize`."""
