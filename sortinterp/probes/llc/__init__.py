"""The local learning coefficient, estimated by sampling around a model's weights."""
